#include "bench/bench.h"

#include <fcntl.h>

#include "base/memory.h"

#define MAX_WINDOW (2 * GIB)

/* One target's part in a trial. Like a rank, it has an engine of its own. */
struct runner {
	const struct bench *bench;
	const struct trial *trial;
	struct target *target;
	struct engine *engine;
	struct gpu *gpu; /* the engine's handle */
	struct task task;
	bool validating;
	uint64_t round; /* where the writes under way begin */
	uint64_t began, ended;
	struct speed speed;
};

struct runners {
	struct runner items[BENCH_MAX_TARGETS];
	size_t count;
};

static bool takes_part(const struct target *target, enum operation operation)
{
	return operation == OPERATION_WRITE  ? target->is_folder :
	       operation == OPERATION_UPLOAD ? target->gpu != NULL :
					       true;
}

/* ---- One pass over one target ---- */

static int read_range(struct runner *runner, uint64_t offset, uint64_t length, struct tally *tally,
		      struct ckptfs_error *err)
{
	const struct target *target = runner->target;
	bool staged = runner->trial->sequential && target->gpu;
	struct request request = {
		.tensor = target->bytes.stored,
		.start = &(int64_t){ (int64_t)offset },
		.size = &(int64_t){ (int64_t)length },
		.address = staged ? (uintptr_t)target->host :
				    target->address + offset % target->window,
		.gpu = staged ? NULL : runner->gpu,
	};

	TRY(transfer_run(&(struct transfer){ runner->engine, target->catalog, &request, 1,
					     .discard = runner->trial->operation == OPERATION_FETCH,
					     .progress = runner->bench->progress, .tally = tally },
			 err));
	return staged ? target_copy(target, GPU_UPLOAD, target->host, offset % target->window,
				    length, err) :
			0;
}

static int read_pass(struct runner *runner, struct ckptfs_error *err)
{
	const struct target *target = runner->target;
	uint64_t round = target->window, length;
	struct tally tally = { 0 };

	if (runner->trial->sequential)
		round = MIN(runner->engine->settings.threads * BLOCK_SIZE_BYTES, target->host_size);
	for (uint64_t at = 0; at < runner->speed.bytes; at += length) {
		length = MIN(round, runner->speed.bytes - at);
		length = MIN(length, target->window - at % target->window);
		TRY(read_range(runner, at, length, &tally, err));
		if (runner->validating)
			TRY(target_validate(target, at, length, err));
	}
	runner->speed.cached = tally.page_cache;
	runner->speed.paths = tally.paths;
	return 0;
}

static int write_from_gpu(const struct runner *runner, uint64_t at, uint64_t length,
			  struct ckptfs_error *err)
{
	const struct target *target = runner->target;
	struct pool *pool = runner->engine->pool;
	struct slot *slot = pool_borrow(pool, gpu_numa_node(runner->gpu), SLOT_SIZE);
	int rc;

	if (!slot)
		return error_no_memory(err);
	pool_pin(pool, slot, runner->gpu);
	rc = target_copy(target, GPU_DOWNLOAD, slot_data(slot), at % target->window, length, err);
	if (rc == 0)
		rc = output_write(&target->output, slot_data(slot), length, at, err);
	pool_release(pool, slot);
	return rc;
}

static int write_block(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct runner *runner = arg;
	const struct target *target = runner->target;
	uint64_t block = runner->engine->settings.request_size, at = runner->round + index * block;

	for (uint64_t end = MIN(at + block, target->size), length; at < end; at += length) {
		length = MIN(end - at, target->window - at % target->window);
		TRY(target->gpu ? write_from_gpu(runner, at, length, err) :
				  output_write(&target->output, target->host + at % target->window,
					       length, at, err));
		runner->bench->progress->done += length;
	}
	return 0;
}

static int write_pass(struct runner *runner, struct ckptfs_error *err)
{
	const struct engine_settings *settings = &runner->engine->settings;
	struct target *target = runner->target;
	uint64_t round = runner->trial->sequential ?
				 (uint64_t)settings->threads * settings->request_size :
				 target->size;

	TRY(output_reserve(&target->output, target->size, err));
	for (runner->round = 0; runner->round < target->size; runner->round += round)
		TRY(workers_for(
			runner->engine->workers,
			div_up(MIN(round, target->size - runner->round), settings->request_size),
			settings->threads, write_block, runner, runner->bench->progress, err));
	runner->speed.paths =
		fcntl(target->output.fd, F_GETFL) & O_DIRECT ? PATH_DIRECT : PATH_BUFFERED;
	return target_end_file(target, err);
}

static int upload_pass(struct runner *runner, struct ckptfs_error *err)
{
	const struct target *target = runner->target;

	for (uint64_t at = 0; at < runner->speed.bytes; at += target->host_size)
		TRY(target_copy(target, GPU_UPLOAD, target->host, 0,
				MIN(target->host_size, runner->speed.bytes - at), err));
	return 0;
}

static int run_pass(void *arg, struct progress *unused, struct ckptfs_error *err)
{
	struct runner *runner = arg;
	enum operation operation = runner->trial->operation;

	(void)unused;
	runner->began = now_ns();
	TRY(operation == OPERATION_WRITE  ? write_pass(runner, err) :
	    operation == OPERATION_UPLOAD ? upload_pass(runner, err) :
					    read_pass(runner, err));
	runner->ended = now_ns();
	runner->speed.seconds = (double)(runner->ended - runner->began) / NS_PER_S;
	return 0;
}

/* ---- One loop over all targets ---- */

static int prepare(const struct runner *runner, struct ckptfs_error *err)
{
	if (runner->trial->operation == OPERATION_WRITE)
		return target_begin_file(runner->target, runner->trial->settings.io != IO_BUFFERED,
					 err);
	return target_evict(runner->target, err);
}

static int run_together(struct runners *runners, struct ckptfs_error *err)
{
	size_t started = 0;
	int rc = 0;

	while (rc == 0 && started < runners->count) {
		struct runner *runner = &runners->items[started];

		runner->task = (struct task){ .run = run_pass, .arg = runner };
		rc = task_start(&runner->task, err);
		started += rc == 0;
	}
	for (size_t i = 0; i < started; i++) {
		int result = task_wait(&runners->items[i].task, NULL, NULL, rc ? NULL : err);

		rc = rc ? rc : result;
	}
	return rc;
}

static double cpu_seconds(void)
{
	return (double)clock() / CLOCKS_PER_SEC;
}

static int run_loop(struct runners *runners, struct result *result, struct ckptfs_error *err)
{
	uint64_t began = UINT64_MAX, ended = 0;

	for (size_t i = 0; i < runners->count; i++)
		TRY(prepare(&runners->items[i], err));
	result->cpu_seconds = -cpu_seconds();
	TRY(run_together(runners, err));
	result->cpu_seconds += cpu_seconds();
	for (size_t i = 0; i < runners->count; i++) {
		const struct runner *runner = &runners->items[i];

		result->each[runner->target - runner->bench->targets] = runner->speed;
		result->total.bytes += runner->speed.bytes;
		result->total.cached += runner->speed.cached;
		result->total.paths |= runner->speed.paths;
		began = MIN(began, runner->began);
		ended = MAX(ended, runner->ended);
	}
	result->total.seconds = (double)(ended - began) / NS_PER_S;
	return 0;
}

/* Off the clock. A read is done once more, over other noise, so that a skipped byte shows. */
static int validate(struct runner *runner, struct ckptfs_error *err)
{
	const struct target *target = runner->target;

	if (runner->trial->operation == OPERATION_WRITE)
		return target_validate(target, 0, target->size, err);
	if (runner->trial->operation != OPERATION_READ)
		return 0;
	TRY(target_fill(target, runner->bench->results.count + 1, err));
	TRY(prepare(runner, err));
	runner->validating = true;
	runner->bench->progress->total += runner->speed.bytes;
	return read_pass(runner, err);
}

/* ---- Trials ---- */

static int add_runner(struct runners *runners, const struct bench *bench, struct target *target,
		      const struct trial *trial, struct ckptfs_error *err)
{
	struct runner *runner = &runners->items[runners->count];

	*runner = (struct runner){ bench, trial, .target = target };
	runner->speed.bytes = trial->limit ? MIN(trial->limit, target->size) : target->size;
	TRY(engine_new(&trial->settings, 0, &runner->engine, err));
	engine_hold_gpus(runner->engine);
	runners->count++;
	if (target->gpu)
		TRY(gpu_by_ordinal(runner->engine->gpus, target->device, &runner->gpu, err));
	return 0;
}

static void runners_free(struct runners *runners)
{
	for (size_t i = 0; i < runners->count; i++) {
		engine_release_gpus(runners->items[i].engine, true);
		engine_free(runners->items[i].engine);
	}
}

static int by_time(const void *a, const void *b)
{
	return COMPARE(((const struct result *)a)->total.seconds,
		       ((const struct result *)b)->total.seconds);
}

int bench_run(struct bench *bench, const struct trial *trial, struct result *out,
	      struct ckptfs_error *err)
{
	CLEANUP(runners_free) struct runners runners = { 0 };
	AUTO_FREE struct result *loops = calloc(trial->loops, sizeof(*loops));
	struct result *result;

	if (!loops)
		return error_no_memory(err);
	for (size_t i = 0; i < bench->count; i++)
		if (takes_part(&bench->targets[i], trial->operation))
			TRY(add_runner(&runners, bench, &bench->targets[i], trial, err));
	if (!runners.count)
		return 0;
	for (unsigned i = 0; i < trial->loops; i++)
		TRY(run_loop(&runners, &loops[i], err));
	for (size_t i = 0; bench->validate && i < runners.count; i++)
		TRY(validate(&runners.items[i], err));
	result = ARRAY_PUSH(&bench->results);
	if (!result)
		return error_no_memory(err);
	qsort(loops, trial->loops, sizeof(*loops), by_time);
	*result = loops[(trial->loops - 1) / 2];
	result->trial = *trial;
	result->trial.settings = runners.items[0].engine->settings;
	if (trial->operation == OPERATION_WRITE)
		result->trial.settings.queue_depth = 1;
	bench->cpus = runners.items[0].engine->cpus;
	if (out)
		*out = *result;
	return 0;
}

uint64_t bench_bytes(const struct bench *bench, enum operation operation)
{
	uint64_t bytes = 0;

	for (size_t i = 0; i < bench->count; i++)
		if (takes_part(&bench->targets[i], operation))
			bytes += bench->targets[i].size;
	return bytes;
}

int bench_open(struct bench *bench, uint64_t size, struct ckptfs_error *err)
{
	uint64_t memory = MIN(MAX_WINDOW, memory_status().available / 4 / bench->count);

	for (size_t i = 0; i < bench->count; i++) {
		TRY(progress_check(bench->progress, err));
		TRY(target_open(&bench->targets[i], size, memory, err));
	}
	return 0;
}

void bench_close(struct bench *bench)
{
	for (size_t i = 0; i < bench->count; i++)
		target_close(&bench->targets[i]);
}
