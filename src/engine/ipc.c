/* Importing or closing an allocation stalls the copies in flight, so none overlaps them. */
#include "engine/ipc.h"

#include "base/table.h"

#define ALLOCATION_KEY_SIZE offsetof(struct ckptfs_ioc_buffer, offset)

struct importing {
	struct transfer transfer; /* with `requests` aimed at the imports */
	struct request *requests;
	struct gpu_allocation *imports;
	size_t import_count;
	struct table by_handle;
};

static void importing_free(struct importing *state)
{
	for (size_t i = 0; i < state->import_count; i++)
		gpu_unimport(&state->imports[i]);
	table_free(&state->by_handle);
	free(state->imports);
	free(state->requests);
}

static int import_once(struct importing *state, const struct ckptfs_ioc_buffer *buffer,
		       struct gpu_allocation **out, struct ckptfs_error *err)
{
	struct gpu *gpu;

	*out = table_get(&state->by_handle, buffer, ALLOCATION_KEY_SIZE);
	if (*out)
		return 0;
	*out = &state->imports[state->import_count];
	TRY(gpu_by_uuid(state->transfer.engine->gpus, buffer->device, &gpu, err));
	TRY(gpu_import(gpu, buffer, *out, err));
	state->import_count++;
	return table_put(&state->by_handle, buffer, ALLOCATION_KEY_SIZE, *out) ?
		       error_no_memory(err) :
		       0;
}

static int aim(struct importing *state, struct request *request,
	       const struct ckptfs_ioc_buffer *buffer, struct ckptfs_error *err)
{
	const struct catalog *catalog = state->transfer.catalog;
	struct gpu_allocation *import;
	struct request_size size;

	TRY(progress_check(state->transfer.progress, err));
	TRY(request_check_user(catalog, request, &size, err));
	if (!size.bytes)
		return 0;
	TRY(import_once(state, buffer, &import, err));
	if (buffer->offset > import->size || size.reach > import->size - buffer->offset)
		return tensor_error(err, EINVAL, catalog->path, request->tensor,
				    "%" PRIu64 " bytes at offset %" PRIu64
				    " do not fit in the destination's allocation of %" PRIu64,
				    size.reach, buffer->offset, import->size);
	request->gpu = import->gpu;
	request->address = import->base + buffer->offset;
	return 0;
}

/* `prefetching`, which may be NULL, is cancelled once the transfer can take over. */
static int import_and_run(const struct transfer *transfer, const struct ckptfs_ioc_buffer *buffers,
			  struct progress *prefetching, struct ckptfs_error *err)
{
	CLEANUP(importing_free) struct importing state = { .transfer = *transfer };

	state.requests = calloc(transfer->count, sizeof(*state.requests));
	state.imports = calloc(transfer->count, sizeof(*state.imports));
	if (!state.requests || !state.imports)
		return error_no_memory(err);
	for (size_t i = 0; i < transfer->count; i++) {
		state.requests[i] = transfer->requests[i];
		TRY(error_in_request(err, aim(&state, &state.requests[i], &buffers[i], err), i));
	}
	if (prefetching)
		prefetching->cancelled = true;
	state.transfer.requests = state.requests;
	return transfer_run(&state.transfer, err);
}

static int prefetch(void *arg, struct progress *progress, struct ckptfs_error *err)
{
	struct transfer *transfer = arg;

	transfer->progress = progress;
	return transfer_run(transfer, err);
}

/* Creating a context takes about a tenth of a second, in which the disk can be reading. */
static int run_behind_prefetch(const struct transfer *transfer,
			       const struct ckptfs_ioc_buffer *buffers, struct ckptfs_error *err)
{
	struct tally early = { 0 }, *tally = transfer->tally;
	struct transfer ahead = *transfer;
	struct task task = { .run = prefetch, .arg = &ahead };
	int rc;

	ahead.discard = ahead.prefetch = true;
	ahead.tally = &early;
	if (task_start(&task, NULL) < 0)
		return import_and_run(transfer, buffers, NULL, err);
	rc = import_and_run(transfer, buffers, &task.progress, err);
	task.progress.cancelled = true;
	task_wait(&task, NULL, NULL, NULL);
	if (tally) {
		/* What this load read early was no hit. */
		tally->cache -= MIN(tally->cache, early.disk + early.page_cache);
		tally->disk += early.disk;
		tally->page_cache += early.page_cache;
		tally->paths |= early.paths;
	}
	return rc;
}

int transfer_run_imported(const struct transfer *transfer, const struct ckptfs_ioc_buffer *buffers,
			  bool release, struct ckptfs_error *err)
{
	struct engine *engine = transfer->engine;
	int rc = 0;

	engine_hold_gpus(engine);
	if (transfer->count && transfer->keep && engine->settings.io != IO_GDS &&
	    !gpus_count(engine->gpus))
		rc = run_behind_prefetch(transfer, buffers, err);
	else if (transfer->count)
		rc = import_and_run(transfer, buffers, NULL, err);
	engine_release_gpus(engine, release);
	return rc;
}
