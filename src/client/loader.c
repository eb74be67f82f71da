/* Collects a load's requests, runs them in the background, and reports on that. */
#include <stdio.h>

#include "client/marks.h"
#include "client/route.h"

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
	free(load->streams.named.items);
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
	TRY(refuse_if_started(load, err));
	return caller_streams_add(&load->streams, device, stream, err);
}

void ckptfs_load_expect_more(struct ckptfs_load *load)
{
	load->expect_more = true;
}

int ckptfs_load_mark(struct ckptfs_load *load, struct ckptfs_marks *marks, struct ckptfs_error *err)
{
	TRY(refuse_if_started(load, err));
	load->marks = marks;
	load->follows = false;
	return 0;
}

int ckptfs_load_since(struct ckptfs_load *load, struct ckptfs_marks *marks,
		      struct ckptfs_error *err)
{
	TRY(ckptfs_load_mark(load, marks, err));
	load->follows = true;
	return 0;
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
		"decoded on the GPU",
		"decoded on the CPU as the GPU could not load the kernel",
		"updated in place",
	};
	struct ckptfs_load_report *report = &load->report;
	size_t len = 0;

	report->bytes = load->tally.delivered;
	report->disk_bytes = load->tally.disk;
	report->page_cache_bytes = load->tally.page_cache;
	report->cache_bytes = load->tally.cache;
	report->seconds = (double)(now_ns() - started) / NS_PER_S;
	report->ways = load_ways(load) |
		       (load->tally.paths & PATH_UNPINNED ? CKPTFS_WAY_UNPINNED : 0) |
		       (load->tally.paths & PATH_CUFILE ? CKPTFS_WAY_CUFILE : 0) |
		       (load->tally.paths & PATH_GPU_DECODED ? CKPTFS_WAY_GPU_DECODED : 0) |
		       (load->tally.paths & PATH_NO_KERNEL ? CKPTFS_WAY_NO_KERNEL : 0);
	if (load->ckpt->catalog->mount_generation && !load->bypassed &&
	    report->ways & CKPTFS_WAY_LOCAL)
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
	if (load->marks) {
		rc = load_marked(load, err);
	} else {
		engine_hold_gpus(load->engine);
		rc = load_prepare(load, err) ?: load_fill(load, err);
		engine_release_gpus(load->engine, false);
	}
	write_report(load, started);
	return rc;
}

int ckptfs_load_start(struct ckptfs_load *load, struct ckptfs_error *err)
{
	struct progress *progress = &load->task.progress;

	TRY(refuse_if_started(load, err));
	TRY(checkpoint_engine(load->ckpt, &load->engine, err));
	load->tally = (struct tally){ 0 };
	load->bypassed = false;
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
