/* Collects a load's requests, chooses a way for each, and runs them in the background. */
#include "client/load.h"

#include <stdio.h>

#include "plan/plan.h"

/* A context takes the daemon a tenth of a second. Reading this much from a mount takes less. */
#define SMALL_LOAD (64 * MIB)

int ckptfs_load_new(struct ckptfs *ckpt, struct ckptfs_load **out, struct ckptfs_error *err)
{
	AUTO_FREE struct ckptfs_load *load = calloc(1, sizeof(*load));

	if (!load)
		return error_no_memory(err);
	load->ckpt = ckpt;
	load->report.way = load->way;
	load->report.fallback = load->fallback.message;
	*out = TAKE(load);
	return 0;
}

/* A forked child inherits the load but not its thread. */
static bool is_started(const struct ckptfs_load *load)
{
	return load->started_in && load->started_in == getpid();
}

void ckptfs_load_free(struct ckptfs_load *load)
{
	if (!load)
		return;
	if (is_started(load)) {
		ckptfs_load_cancel(load);
		ckptfs_load_wait(load, NULL, NULL, NULL);
	}
	free(load->targets.items);
	free(load->streams.items);
	arena_free(&load->arena);
	free(load);
}

static int refuse_if_started(const struct ckptfs_load *load, struct ckptfs_error *err)
{
	return is_started(load) ? error_set(err, EBUSY, "the load is running") : 0;
}

static bool keep_terms(struct ckptfs_load *load, const int64_t **terms, int ndim)
{
	if (!*terms)
		return true;
	*terms = arena_copy(&load->arena, *terms, (size_t)ndim * sizeof(**terms));
	return *terms;
}

static int add_target(struct ckptfs_load *load, const struct ckptfs_request *given,
		      struct ckptfs_error *err)
{
	const struct catalog *catalog = load->ckpt->catalog;
	struct request request = { .start = given->start,
				   .size = given->size,
				   .dtype = given->dtype,
				   .strides = given->strides,
				   .address = (uintptr_t)given->data };
	struct request_size size;
	struct target *target;
	int ndim;

	TRY(checkpoint_tensor(load->ckpt, given->tensor, &request.tensor, err));
	TRY(request_check_user(catalog, &request, &size, err));
	if (given->memory != CKPTFS_MEMORY_HOST && given->memory != CKPTFS_MEMORY_CUDA)
		return tensor_error(err, EINVAL, catalog->path, request.tensor,
				    "unknown kind of memory");
	if (size.reach > (given->data ? given->capacity : 0))
		return tensor_error(err, EINVAL, catalog->path, request.tensor,
				    "it needs %" PRIu64 " bytes, but the destination has %" PRIu64,
				    size.reach, given->data ? given->capacity : 0);
	ndim = request.tensor->ndim;
	if (!keep_terms(load, &request.start, ndim) || !keep_terms(load, &request.size, ndim) ||
	    !keep_terms(load, &request.strides, ndim))
		return error_no_memory(err);
	target = ARRAY_PUSH(&load->targets);
	if (!target)
		return error_no_memory(err);
	*target = (struct target){ .request = request, .size = size, .memory = given->memory };
	return 0;
}

int ckptfs_load_add(struct ckptfs_load *load, const struct ckptfs_request *requests, size_t count,
		    struct ckptfs_error *err)
{
	size_t before = load->targets.count;

	TRY(refuse_if_started(load, err));
	for (size_t i = 0; i < count; i++) {
		int rc = add_target(load, &requests[i], err);

		if (rc < 0) {
			load->targets.count = before;
			return error_in_request(err, rc, before + i);
		}
	}
	return 0;
}

int ckptfs_load_after_stream(struct ckptfs_load *load, int device, void *stream,
			     struct ckptfs_error *err)
{
	struct caller_stream *added;

	TRY(refuse_if_started(load, err));
	added = ARRAY_PUSH(&load->streams);
	if (!added)
		return error_no_memory(err);
	*added = (struct caller_stream){ device, stream };
	return 0;
}

void ckptfs_load_expect_more(struct ckptfs_load *load)
{
	load->expect_more = true;
}

/* Waits until no queued kernel can still be using memory like this allocation's. */
static int wait_for_caller(const struct ckptfs_load *load, const struct gpu_allocation *allocation,
			   struct ckptfs_error *err)
{
	bool named = false;

	for (size_t i = 0; i < load->streams.count && !allocation->context; i++) {
		if (load->streams.items[i].device == gpu_ordinal(allocation->gpu)) {
			TRY(gpu_wait_for(allocation->gpu, load->streams.items[i].stream, err));
			named = true;
		}
	}
	return named ? 0 : gpu_wait_context(allocation, err);
}

static bool holds(const struct gpu_allocation *allocation, uint64_t address, uint64_t length)
{
	return address >= allocation->base && length <= allocation->size &&
	       address - allocation->base <= allocation->size - length;
}

/* The daemon rounds once, so it cannot cast for the dtype option and again for the request. */
static enum ckptfs_way choose_way(const struct catalog *catalog, const struct target *target)
{
	const struct request *request = &target->request;
	const struct tensor *tensor = request->tensor;

	if (!catalog->mount_generation ||
	    (tensor->dtype != tensor->stored && request->dtype && request->dtype != tensor->dtype))
		return CKPTFS_WAY_LOCAL;
	if (target->allocation.exportable)
		return CKPTFS_WAY_IPC;
	return tensor_is_ragged(tensor) ? CKPTFS_WAY_LOCAL : CKPTFS_WAY_BOUNCE;
}

/* `last` is the allocation of the device target before this one, or zero. */
static int find_on_device(struct ckptfs_load *load, struct target *target,
			  struct gpu_allocation *last, struct ckptfs_error *err)
{
	const struct catalog *catalog = load->ckpt->catalog;
	struct request *request = &target->request;
	struct gpu_allocation *found = &target->allocation;

	*found = *last;
	if (!holds(found, request->address, 1))
		TRY(error_prefix(
			err, gpu_find_allocation(load->engine->gpus, request->address, found, err),
			"%s: tensor '%s'", catalog->path, request->tensor->name));
	if (found->exportable && !holds(found, request->address, target->size.reach))
		return tensor_error(err, EINVAL, catalog->path, request->tensor,
				    "its %" PRIu64
				    " bytes run past the end of the destination's allocation",
				    target->size.reach);
	if (found->gpu != last->gpu || found->context != last->context)
		TRY(wait_for_caller(load, found, err));
	*last = *found;
	request->gpu = found->gpu;
	target->way = choose_way(catalog, target);
	return 0;
}

/* In a mount a load may be several plans, of which each would find only its own holes. */
static int check_coverage(const struct catalog *catalog, const struct request *request,
			  struct ckptfs_error *err)
{
	CLEANUP(plan_free) struct plan plan = { 0 };

	if (!catalog->mount_generation || !request->tensor->has_holes)
		return 0;
	return plan_build(&plan, catalog, request, 1, err);
}

static int prepare(struct ckptfs_load *load, struct ckptfs_error *err)
{
	struct gpu_allocation last = { 0 };

	for (size_t i = 0; i < load->targets.count; i++) {
		struct target *target = &load->targets.items[i];

		target->way = target->size.bytes ? CKPTFS_WAY_LOCAL : 0;
		TRY(error_in_request(
			err, check_coverage(load->ckpt->catalog, &target->request, err), i));
		if (target->size.bytes && target->memory == CKPTFS_MEMORY_CUDA)
			TRY(error_in_request(err, find_on_device(load, target, &last, err), i));
	}
	return 0;
}

static unsigned ways_chosen(const struct ckptfs_load *load)
{
	unsigned ways = 0;

	for (size_t i = 0; i < load->targets.count; i++)
		ways |= load->targets.items[i].way;
	return ways;
}

/* Counts whole rows of each tensor's first dimension, since a read may not be able to skip any. */
static bool is_small(const struct ckptfs_load *load)
{
	uint64_t bytes = 0;

	for (size_t i = 0; i < load->targets.count && bytes <= SMALL_LOAD; i++) {
		const struct request *request = &load->targets.items[i].request;
		const struct tensor *tensor = request->tensor;
		uint64_t whole = tensor_bytes(tensor);

		if (!(load->targets.items[i].way & (CKPTFS_WAY_IPC | CKPTFS_WAY_BOUNCE)))
			continue;
		bytes += request->size && tensor->ndim ?
				 whole / (uint64_t)tensor->shape[0] * (uint64_t)request->size[0] :
				 whole;
	}
	return bytes <= SMALL_LOAD;
}

static void do_without_daemon(struct ckptfs_load *load)
{
	load->task.progress.done = 0;
	load->tally.delivered = 0;
	for (size_t i = 0; i < load->targets.count; i++)
		if (load->targets.items[i].way)
			load->targets.items[i].way = CKPTFS_WAY_LOCAL;
}

static int load_by_daemon(struct ckptfs_load *load, struct ckptfs_error *err)
{
	CLEANUP(link_closep) struct link *link = NULL;
	unsigned ways = ways_chosen(load);
	bool bounces = ways & CKPTFS_WAY_BOUNCE;
	int rc = 0;

	if (!bounces && !(ways & CKPTFS_WAY_IPC))
		return 0;
	TRY(link_open(load->ckpt->catalog, &load->task.progress, &load->tally, &link, err));
	if (!load->expect_more && is_small(load) && link_needs_context(link)) {
		do_without_daemon(load);
		return 0;
	}
	if (ways & CKPTFS_WAY_IPC)
		rc = load_by_ipc(load, link, !bounces && !load->expect_more, err);
	if (bounces && rc == 0)
		rc = load_by_bounce(load, link, err);
	if (rc < 0 || (bounces && !load->expect_more))
		link_release_gpu(load->ckpt->catalog);
	if (rc != -ENODEV)
		return rc;
	load->fallback = *err;
	do_without_daemon(load);
	return 0;
}

static int load_locally(struct ckptfs_load *load, struct ckptfs_error *err)
{
	AUTO_FREE struct request *requests = calloc(load->targets.count + 1, sizeof(*requests));
	struct transfer transfer = { .engine = load->engine,
				     .catalog = load->ckpt->catalog,
				     .requests = requests,
				     .count = load->targets.count,
				     .keep = KEEP_CACHED,
				     .progress = &load->task.progress,
				     .tally = &load->tally };
	/* Stands in for the requests that went another way, so that indexes keep their meaning. */
	const struct tensor nothing = { .name = "",
					.dtype = CKPTFS_U8,
					.stored = CKPTFS_U8,
					.ndim = 1,
					.shape = &(int64_t){ 0 } };

	if (!requests)
		return error_no_memory(err);
	for (size_t i = 0; i < load->targets.count; i++) {
		const struct target *target = &load->targets.items[i];

		requests[i] = target->way == CKPTFS_WAY_LOCAL ?
				      target->request :
				      (struct request){ .tensor = &nothing };
	}
	return transfer_run(&transfer, err);
}

static void write_report(struct ckptfs_load *load, uint64_t started)
{
	static const char *const words[] = {
		"read in this process",
		"uploaded by the daemon over CUDA IPC",
		"uploaded by the daemon through a bounce buffer",
		"read from the mount",
		"without pinned memory",
		"through libcufile",
	};
	struct ckptfs_load_report *report = &load->report;
	size_t len = 0;

	report->bytes = load->tally.delivered;
	report->disk_bytes = load->tally.disk;
	report->page_cache_bytes = load->tally.page_cache;
	report->cache_bytes = load->tally.cache;
	report->seconds = (double)(now_ns() - started) / NS_PER_S;
	report->ways = ways_chosen(load) |
		       (load->tally.paths & PATH_UNPINNED ? CKPTFS_WAY_UNPINNED : 0) |
		       (load->tally.paths & PATH_CUFILE ? CKPTFS_WAY_CUFILE : 0);
	if (load->ckpt->catalog->mount_generation && report->ways & CKPTFS_WAY_LOCAL)
		report->ways ^= CKPTFS_WAY_LOCAL | CKPTFS_WAY_MOUNT_READ;
	snprintf(load->way, sizeof(load->way), "nothing to read");
	for (size_t i = 0; i < COUNT_OF(words); i++)
		if (report->ways & 1U << i)
			len += (size_t)sprintf(load->way + len, "%s%s", len ? ", " : "", words[i]);
}

static int run(void *arg, struct progress *progress, struct ckptfs_error *err)
{
	struct ckptfs_load *load = arg;
	uint64_t started = now_ns();
	int rc;

	(void)progress;
	engine_hold_gpus(load->engine);
	rc = prepare(load, err);
	if (rc == 0)
		rc = load_by_daemon(load, err);
	if (rc == 0 && ways_chosen(load) & CKPTFS_WAY_LOCAL)
		rc = load_locally(load, err);
	engine_release_gpus(load->engine, false);
	write_report(load, started);
	return rc;
}

int ckptfs_load_start(struct ckptfs_load *load, struct ckptfs_error *err)
{
	struct progress *progress = &load->task.progress;

	TRY(refuse_if_started(load, err));
	TRY(checkpoint_engine(load->ckpt, &load->engine, err));
	load->tally = (struct tally){ 0 };
	load->fallback.message[0] = '\0';
	progress->cancelled = false;
	progress->done = progress->total = 0;
	for (size_t i = 0; i < load->targets.count; i++)
		progress->total += load->targets.items[i].size.bytes;
	load->task.run = run;
	load->task.arg = load;
	TRY(task_start(&load->task, err));
	load->started_in = getpid();
	return 0;
}

int ckptfs_load_wait(struct ckptfs_load *load, ckptfs_progress_fn progress, void *arg,
		     struct ckptfs_error *err)
{
	int rc;

	if (!is_started(load))
		return error_set(err, EINVAL, "the load was not started");
	rc = task_wait(&load->task, progress, arg, err);
	load->started_in = 0;
	return rc;
}

int ckptfs_load_run(struct ckptfs_load *load, struct ckptfs_error *err)
{
	TRY(ckptfs_load_start(load, err));
	return ckptfs_load_wait(load, NULL, NULL, err);
}

void ckptfs_load_cancel(struct ckptfs_load *load)
{
	load->task.progress.cancelled = true;
}

const struct ckptfs_load_report *ckptfs_load_report(const struct ckptfs_load *load)
{
	return &load->report;
}
