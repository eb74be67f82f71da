#include "client/marks.h"

#include "catalog/derive.h"
#include "client/route.h"
#include "engine/fingerprint.h"
#include "engine/update.h"
#include "format/pack/delta.h"

/* Of the available memory, for what a load in full has checked and the page cache lacks. */
#define CACHE_SHARE 4

struct mark {
	uint64_t address;
	uint64_t request; /* a checksum of what was asked for */
	uint64_t id;	  /* of the pack that it came from; 0 if it is not known what lies there */
	struct fingerprint fingerprint;
	uint64_t run; /* the last that wrote there */
	/* Of the run that met it last. */
	uint64_t seen;
	uint64_t asked; /* as `request` */
	size_t target;	/* the first with this destination */
};

struct ckptfs_marks {
	pthread_mutex_t lock; /* over the table */
	uint64_t runs;
	struct table table; /* from an address to its mark */
	struct arena arena;
	pthread_mutex_t turn; /* over the rest, which only loads that follow use */
	/* Without a catalog. Its engine keeps threads, kernels and pinned memory between loads. */
	struct ckptfs *home;
	struct engine *engine; /* that the hold's slots are from */
	pid_t pid;
	struct hold hold;
};

int ckptfs_marks_new(struct ckptfs_marks **out, struct ckptfs_error *err)
{
	*out = calloc(1, sizeof(**out));
	if (!*out)
		return error_no_memory(err);
	pthread_mutex_init(&(*out)->lock, NULL);
	pthread_mutex_init(&(*out)->turn, NULL);
	return 0;
}

void ckptfs_marks_free(struct ckptfs_marks *marks)
{
	if (!marks)
		return;
	if (marks->pid == getpid())
		hold_free(&marks->hold, marks->engine->pool);
	ckptfs_close(marks->home);
	table_free(&marks->table);
	arena_free(&marks->arena);
	free(marks);
}

static int choose_engine(struct ckptfs_marks *marks, struct ckptfs_load *load,
			 struct ckptfs_error *err)
{
	if (!marks->home) {
		marks->home = calloc(1, sizeof(*marks->home));
		if (!marks->home)
			return error_no_memory(err);
		marks->home->settings = load->ckpt->settings;
		if (!marks->home->settings.cache_given)
			marks->home->settings.cache =
				engine_available_memory(load->engine) / CACHE_SHARE;
		marks->home->settings.cache_given = true;
	}
	TRY(checkpoint_engine(marks->home, &marks->engine, err));
	if (marks->pid != getpid())
		marks->hold = (struct hold){ 0 };
	marks->pid = getpid();
	load->engine = marks->engine;
	return 0;
}

static void hash_terms(uint64_t *hash, const int64_t *terms, int count)
{
	*hash = pack_checksum(terms, terms ? (size_t)count * sizeof(*terms) : 0, *hash);
}

/* The same for requests that put the same stored elements in the same places, in any step. */
static uint64_t describe(const struct request *request)
{
	const struct tensor *tensor = request->tensor->tied_to;
	uint64_t hash = pack_checksum(tensor->stored_name, tensor->stored_name_len, tensor->stored);
	struct request_shape shape;

	request_shape(request, &shape);
	hash_terms(&hash, (int64_t[]){ tensor->dtype, shape.dtype }, 2);
	hash_terms(&hash, tensor->shape, tensor->ndim);
	hash_terms(&hash, shape.box.start, tensor->ndim);
	hash_terms(&hash, shape.box.size, tensor->ndim);
	hash_terms(&hash, shape.strides, tensor->ndim);
	for (size_t i = 0; tensor->is_cut && i < tensor->chunks.count; i++) {
		const struct chunk *chunk = &tensor->chunks.items[i];
		const struct derivation *from = chunk->from;

		hash_terms(&hash, chunk->start, tensor->ndim);
		hash_terms(&hash, chunk->size, tensor->ndim);
		if (!from)
			continue;
		hash = pack_checksum(from->tensor->stored_name, from->tensor->stored_name_len,
				     hash);
		hash_terms(&hash, from->tensor->shape, from->tensor->ndim);
		hash_terms(&hash, from->chunk->start, from->tensor->ndim);
		hash_terms(&hash, from->first, from->tensor->ndim);
		hash_terms(&hash, &from->step, 1);
	}
	return hash | 1;
}

/* One run of a load. Each array has room for all of its targets. */
struct run {
	struct ckptfs_load *load;
	struct ckptfs_marks *marks;
	uint64_t id, number;
	struct mark **found; /* by target; NULL for one that is empty */
	/* A selection of the targets. */
	size_t count, *indexes;
	struct request *requests;
	struct fingerprint *prints;
	bool *taken;
};

static void run_free(struct run *run)
{
	free((void *)run->found);
	free(run->indexes);
	free(run->requests);
	free(run->prints);
	free(run->taken);
}

static void select_target(struct run *run, size_t index)
{
	run->indexes[run->count] = index;
	run->requests[run->count++] = run->load->targets.items[index].request;
}

/* Yields `rc`, of a call that was given the selection. */
static int blame_target(const struct run *run, int rc, struct ckptfs_error *err)
{
	if (rc < 0 && err->request >= 0)
		err->request = (int64_t)run->indexes[err->request];
	return rc;
}

static bool is_cast(const struct request *request)
{
	const struct tensor *tensor = request->tensor;

	return tensor->dtype != tensor->stored ||
	       (request->dtype && request->dtype != tensor->dtype);
}

/* `asked` becomes 0 for a destination that is cast, or that different requests write to. */
static int find_marks(struct run *run, struct ckptfs_error *err)
{
	struct ckptfs_marks *marks = run->marks;

	LOCKED(&marks->lock);
	run->number = ++marks->runs;
	for (size_t i = 0; i < run->load->targets.count; i++) {
		const struct request *request = &run->load->targets.items[i].request;
		struct mark *mark = table_get(&marks->table, &request->address, sizeof(uint64_t));
		uint64_t asked;

		if (!run->load->targets.items[i].size.bytes || (!mark && !run->id))
			continue;
		if (!mark) {
			mark = arena_copy(&marks->arena,
					  &(struct mark){ .address = request->address },
					  sizeof(*mark));
			if (!mark ||
			    table_put(&marks->table, &mark->address, sizeof(uint64_t), mark))
				return error_no_memory(err);
		}
		asked = run->id && !is_cast(request) ? describe(request) : 0;
		if (mark->seen != run->number)
			mark->target = i;
		mark->asked = mark->target == i || mark->asked == asked ? asked : 0;
		mark->seen = run->number;
		run->found[i] = mark;
	}
	return 0;
}

static bool may_hold(const struct mark *mark)
{
	return mark && mark->id && mark->asked == mark->request;
}

/* Selects the targets that may still hold what the latest of their loads left, and gives its id. */
static uint64_t select_marked(struct run *run)
{
	const struct mark *latest = NULL;
	size_t count = run->load->targets.count;

	for (size_t i = 0; i < count; i++)
		if (may_hold(run->found[i]) && (!latest || run->found[i]->run > latest->run))
			latest = run->found[i];
	if (!latest || (latest->id != run->id && !packs_of(run->load->ckpt->catalog)->reference))
		return 0;
	for (size_t i = 0; i < count; i++)
		if (may_hold(run->found[i]) && run->found[i]->id == latest->id &&
		    run->found[i]->target == i)
			select_target(run, i);
	return latest->id;
}

static int retake_fingerprints(void *arg, struct progress *progress, struct ckptfs_error *err)
{
	const struct run *run = arg;

	(void)progress;
	for (size_t i = 0; i < run->count; i++)
		run->prints[i] = run->found[run->indexes[i]]->fingerprint;
	return fingerprints_retake(run->load->engine, run->requests, run->count, run->prints, err);
}

/* A GPU takes the fingerprints while the processor fetches, since most of them will match. */
static int fetch_changes(struct run *run, struct update **update, struct ckptfs_error *err)
{
	struct ckptfs_load *load = run->load;
	const uint64_t since = select_marked(run);
	const struct transfer transfer = { .engine = load->engine,
					   .catalog = load->ckpt->catalog,
					   .requests = run->requests,
					   .count = run->count,
					   .progress = &load->task.progress,
					   .tally = &load->tally };
	struct task task = { .run = retake_fingerprints, .arg = run };
	int rc = 0, waited;

	if (!since)
		return 0;
	TRY(task_start(&task, err));
	if (since != run->id)
		rc = update_fetch(&transfer, since, &run->marks->hold, run->taken, update, err);
	waited = task_wait(&task, NULL, NULL, rc < 0 ? NULL : err);
	TRY(blame_target(run, rc, err));
	TRY(waited);
	for (size_t i = 0; i < run->count; i++) {
		run->taken[i] = (run->taken[i] || since == run->id) &&
				run->prints[i].sum == run->found[run->indexes[i]]->fingerprint.sum;
		if (run->taken[i])
			load->targets.items[run->indexes[i]].way = CKPTFS_WAY_UPDATED;
	}
	for (size_t i = 0; i < load->targets.count; i++)
		if (run->found[i] && run->found[i]->asked)
			load->targets.items[i].way = load->targets.items[run->found[i]->target].way;
	return 0;
}

/* Reads what will be loaded in full. The page cache or the engine's keeps what has room. */
static int check_others(struct run *run, struct ckptfs_error *err)
{
	struct ckptfs_load *load = run->load;
	struct transfer transfer = { .engine = load->engine,
				     .catalog = load->ckpt->catalog,
				     .requests = run->requests,
				     .keep = KEEP_CACHED,
				     .discard = true,
				     .progress = &load->task.progress,
				     .tally = &load->tally };

	run->count = 0;
	for (size_t i = 0; i < load->targets.count; i++) {
		if (load->targets.items[i].way == CKPTFS_WAY_UPDATED)
			continue;
		select_target(run, i);
		load->task.progress.total += load->targets.items[i].size.bytes;
	}
	transfer.count = run->count;
	return blame_target(run, transfer_run(&transfer, err), err);
}

static int leave_marks(struct run *run, struct ckptfs_error *err)
{
	run->count = 0;
	for (size_t i = 0; i < run->load->targets.count; i++)
		if (run->found[i] && run->found[i]->asked && run->found[i]->target == i)
			select_target(run, i);
	TRY(fingerprints_take(run->load->engine, run->load->ckpt->catalog, run->requests,
			      run->count, run->prints, err));
	for (size_t i = 0; i < run->count; i++) {
		struct mark *mark = run->found[run->indexes[i]];

		mark->id = run->prints[i].sum ? run->id : 0;
		mark->request = mark->asked;
		mark->fingerprint = run->prints[i];
		mark->run = run->number;
	}
	return 0;
}

static int write_targets(struct run *run, struct update *update, struct ckptfs_error *err)
{
	struct ckptfs_load *load = run->load;

	for (size_t i = 0; i < load->targets.count; i++)
		if (run->found[i])
			run->found[i]->id = 0;
	if (update)
		TRY(update_apply(update, run->taken, err));
	TRY(load_fill(load, err));
	for (size_t i = 0; i < load->targets.count; i++) {
		if (load->targets.items[i].way == CKPTFS_WAY_UPDATED) {
			load->tally.delivered += load->targets.items[i].size.bytes;
			load->task.progress.done += load->targets.items[i].size.bytes;
		}
	}
	return leave_marks(run, err);
}

static int fill(struct run *run, struct ckptfs_error *err)
{
	CLEANUP(update_freep) struct update *update = NULL;
	struct ckptfs_load *load = run->load;

	TRY(load_prepare(load, err));
	TRY(find_marks(run, err));
	if (load->follows) {
		TRY(fetch_changes(run, &update, err));
		TRY(check_others(run, err));
	}
	TRY(progress_check(&load->task.progress, err));
	return load->only_checks ? 0 : write_targets(run, update, err);
}

static int fill_holding_gpus(struct run *run, struct ckptfs_error *err)
{
	int rc;

	engine_hold_gpus(run->load->engine);
	rc = fill(run, err);
	engine_release_gpus(run->load->engine, false);
	return rc;
}

int load_marked(struct ckptfs_load *load, struct ckptfs_error *err)
{
	const struct catalog *catalog = load->ckpt->catalog;
	size_t count = load->targets.count + 1;
	CLEANUP(run_free)
	struct run run = { .load = load,
			   .marks = load->marks,
			   .id = packs_of(catalog) ? packs_of(catalog)->id : 0,
			   .found = (struct mark **)calloc(count, sizeof(*run.found)),
			   .indexes = calloc(count, sizeof(*run.indexes)),
			   .requests = calloc(count, sizeof(*run.requests)),
			   .prints = calloc(count, sizeof(*run.prints)),
			   .taken = calloc(count, sizeof(*run.taken)) };
	int rc;

	if (!run.found || !run.indexes || !run.requests || !run.prints || !run.taken)
		return error_no_memory(err);
	/* A first load may be the only one, so it leaves nothing but marks behind. */
	if (!load->follows)
		return fill_holding_gpus(&run, err);
	LOCKED(&run.marks->turn);
	TRY(choose_engine(run.marks, load, err));
	rc = fill_holding_gpus(&run, err);
	if (!load->only_checks)
		pool_evict(load->engine->pool, 0);
	return rc;
}
