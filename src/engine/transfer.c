#include "engine/transfer.h"

#include "engine/locate.h"
#include "engine/unit.h"
#include "store/backend.h"

#define LONG_STRETCH (256 * MIB)
#define MANY_PIECES 1000
#define BRIEF_UPLOAD (8 * MIB)
#define SHORT_UPLOAD (4 * GIB)
#define MANY_THREADS 16

struct run {
	struct job job;
	const struct transfer *transfer;
	struct plan plan;
	pthread_mutex_t lock; /* over these three */
	struct unit next;
	bool at_end;
	struct hauls hauls;
	bool is_far; /* its storage takes far longer to answer than a block takes to carry */
	bool uploads;
	bool one_lane;
	bool sweeps;		   /* it reads long stretches */
	_Atomic int64_t allowance; /* the blocks that a prefetch may still take */
	struct gate gate;
	struct first_error failure;
};

/*
 * Takes the next unit, or all of a sequential store's, and returns how many that is. It takes none
 * if it gets a `turn` to fetch what they need.
 */
static size_t take_units(struct run *run, struct unit *first, struct haul_turn *turn)
{
	size_t count = 0;

	LOCKED(&run->lock);
	*first = run->next;
	if (!run->at_end)
		*turn = hauls_take_turn(&run->hauls, first);
	if (turn->fetches)
		return 0;
	while (!run->at_end && (!count || (run->next.store == first->store && first->store->codec &&
					   first->store->codec->sequential))) {
		run->at_end = !plan_next_unit(&run->plan, &run->next);
		count++;
	}
	return count;
}

/* 1 once nothing is left to begin. */
static int run_some(struct run *run, struct worker *worker, struct ckptfs_error *err)
{
	const struct transfer *transfer = run->transfer;
	CLEANUP(haul_end_turn) struct haul_turn turn = { 0 };
	struct unit unit;
	size_t count = take_units(run, &unit, &turn);

	if (turn.fetches) {
		haul_fetch(&turn, worker->io);
		transfer_count(transfer, &worker->tally);
		return run->failure.rc != 0;
	}
	worker->haul = turn.haul;
	for (size_t i = 0; i < count; i++, plan_next_unit(&run->plan, &unit)) {
		int rc;

		if (run->failure.rc || (transfer->prefetch && run->allowance-- <= 0))
			return 1;
		TRY(progress_check(transfer->progress, err));
		rc = unit_run(worker, &unit, err);
		transfer_count(transfer, &worker->tally);
		TRY(rc);
	}
	return !count;
}

static bool work(struct job *job)
{
	struct run *run = (struct run *)job;
	const struct transfer *transfer = run->transfer;
	struct worker worker = { .transfer = transfer, .run = transfer_run, .plan = &run->plan };
	struct ckptfs_error err;
	int rc;

	WATCHING(transfer->progress);
	worker.uploader =
		(struct uploader){ .engine = transfer->engine,
				   .tally = &worker.tally,
				   .has_many_pieces = run->plan.pieces.count >= MANY_PIECES,
				   .brief = run->plan.bytes <= BRIEF_UPLOAD,
				   .one_lane = run->one_lane };
	worker.io = engine_take_io(transfer->engine, transfer->catalog, &worker.tally);
	if (worker.io) {
		worker.io->policy.gate = transfer->width ? NULL : &run->gate;
		worker.io->policy.sweeps = run->sweeps;
		do
			rc = run_some(run, &worker, &err);
		while (rc == 0 && !job_is_crowded(job));
		engine_return_io(transfer->engine, worker.io);
	} else {
		rc = error_no_memory(&err);
	}
	first_error_note(&run->failure, rc, &err);
	first_error_note(&run->failure, uploader_finish(&worker.uploader, &err), &err);
	return rc || run->failure.rc;
}

static unsigned count_units(const struct plan *plan, unsigned most)
{
	struct unit unit = { 0 };
	unsigned count = 0;

	while (count < most && plan_next_unit(plan, &unit))
		count++;
	return count;
}

/*
 * Pinning a thread's slot takes about as long as reading a block, and the driver pins one at a
 * time. So until slots are pinned, n blocks go fastest on the square root of n threads.
 */
static unsigned choose_width(const struct run *run, unsigned most)
{
	const struct transfer *transfer = run->transfer;
	unsigned units, width;

	if (run->is_far)
		return MIN(count_units(&run->plan, most) + hauls_count_levels(&run->hauls), most);
	if (!run->uploads || run->plan.bytes <= BRIEF_UPLOAD)
		return count_units(&run->plan, most);
	units = count_units(&run->plan, most * most);
	width = (unsigned)(pool_status(transfer->engine->pool, 0).pinned / SLOT_SIZE);
	while (width * width < units)
		width++;
	return MIN(MIN(width, units), most);
}

/*
 * Each lane of coded frames pins a slot of its own. Many threads keep the link busy with one lane
 * each, and a short load does not repay pinning a second.
 */
static bool needs_only_one_lane(const struct run *run)
{
	const struct store_codec *codec = run->next.store->codec;

	return run->is_far || (codec && codec->frames && run->job.width >= MANY_THREADS &&
			       run->plan.bytes <= SHORT_UPLOAD);
}

static void run_free(struct run *run)
{
	hauls_free(&run->hauls);
	plan_free(&run->plan);
}

int transfer_run(const struct transfer *transfer, struct ckptfs_error *err)
{
	struct engine *engine = transfer->engine;
	unsigned width = transfer->width ?: engine_width(engine, transfer->catalog);
	CLEANUP(run_free)
	struct run run = { .job.work = work,
			   .transfer = transfer,
			   .lock = PTHREAD_MUTEX_INITIALIZER };
	uint64_t asked = 0;

	engine->busy_at = now_ns();
	for (size_t i = 0; i < transfer->count; i++) {
		struct request_size size;

		TRY(error_in_request(
			err, request_check(transfer->catalog, &transfer->requests[i], &size, err),
			i));
		asked += size.bytes;
		run.uploads |= transfer->requests[i].gpu != NULL;
	}
	TRY(progress_check(transfer->progress, err));
	TRY(locate_chunks(transfer, width, err));
	TRY(plan_build(&run.plan, transfer->catalog, transfer->requests, transfer->count, err));
	if (transfer->progress)
		transfer->progress->done += asked - run.plan.bytes;
	if (!plan_next_unit(&run.plan, &run.next))
		return 0;
	run.is_far = run.next.store->file->backend->is_far;
	run.sweeps = plan_stretch(&run.plan) >= LONG_STRETCH;
	run.allowance = (int64_t)(engine->settings.cache / SLOT_SIZE / POOL_PASSING_SHARE);
	hauls_init(&run.hauls, transfer, &run.plan, run.is_far);
	run.job.width = choose_width(&run, width);
	/* Fewer threads fill the link too, and one on every core would slow the caller down. */
	if (transfer->beside_caller && run.uploads && !run.is_far)
		run.job.spared = engine->crowding;
	run.one_lane = needs_only_one_lane(&run);
	gate_init(&run.gate, width, &run.job);
	engine->transfers++;
	job_run(engine->workers, &run.job);
	engine->busy_at = now_ns();
	engine->transfers--;
	return first_error_result(&run.failure, err);
}
