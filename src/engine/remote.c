/*
 * The daemon's side of a load over CUDA IPC. Importing an allocation takes about as long as
 * uploading a block, so each is imported when its first copy is due, while others are on the bus.
 * Closing one waits for every copy in flight, so they are all closed at the end.
 */
#include "base/table.h"
#include "engine/transfer.h"

#define ALLOCATION_KEY_SIZE offsetof(struct ckptfs_ioc_buffer, offset)

struct import {
	const struct ckptfs_ioc_buffer *buffer;
	struct gpu *gpu;
	struct gpu_allocation allocation; /* once `mapped` */
	_Atomic bool mapped;
};

struct remote {
	struct transfer transfer; /* with `requests` aimed at the imports */
	struct request *requests;
	uint64_t *reaches; /* of each request */
	struct import *imports;
	size_t import_count;
	struct table by_handle;
	pthread_mutex_t lock; /* over importing */
};

static void remote_free(struct remote *remote)
{
	for (size_t i = 0; i < remote->import_count; i++)
		if (remote->imports[i].mapped)
			gpu_unimport(&remote->imports[i].allocation);
	table_free(&remote->by_handle);
	free(remote->imports);
	free(remote->reaches);
	free(remote->requests);
}

static int map_once(struct remote *remote, struct import *import, struct ckptfs_error *err)
{
	if (import->mapped)
		return 0;
	LOCKED(&remote->lock);
	if (!import->mapped)
		TRY(gpu_import(import->gpu, import->buffer, &import->allocation, err));
	import->mapped = true;
	return 0;
}

static int map_and_check(struct remote *remote, size_t index, struct ckptfs_error *err)
{
	const struct request *request = &remote->requests[index];
	struct import *import = &remote->imports[request->allocation];
	uint64_t offset = request->address, reach = remote->reaches[index];

	TRY(map_once(remote, import, err));
	if (offset > import->allocation.size || reach > import->allocation.size - offset)
		return tensor_error(err, EINVAL, remote->transfer.catalog->path, request->tensor,
				    "%" PRIu64 " bytes at offset %" PRIu64
				    " do not fit in the destination's allocation of %" PRIu64,
				    reach, offset, import->allocation.size);
	return 0;
}

static int find_base(const struct transfer *transfer, const struct request *request, uint64_t *base,
		     struct ckptfs_error *err)
{
	struct remote *remote = (struct remote *)transfer;
	size_t index = (size_t)(request - remote->requests);

	TRY(error_in_request(err, map_and_check(remote, index, err), index));
	*base = remote->imports[request->allocation].allocation.base;
	return 0;
}

static int find_import(struct remote *remote, const struct ckptfs_ioc_buffer *buffer,
		       struct import **out, struct ckptfs_error *err)
{
	*out = table_get(&remote->by_handle, buffer, ALLOCATION_KEY_SIZE);
	if (*out)
		return 0;
	*out = &remote->imports[remote->import_count++];
	(*out)->buffer = buffer;
	TRY(gpu_by_uuid(remote->transfer.engine->gpus, buffer->device, &(*out)->gpu, err));
	return table_put(&remote->by_handle, buffer, ALLOCATION_KEY_SIZE, *out) ?
		       error_no_memory(err) :
		       0;
}

static int aim(struct remote *remote, size_t index, const struct ckptfs_ioc_buffer *buffer,
	       struct ckptfs_error *err)
{
	struct request *request = &remote->requests[index];
	struct request_size size;
	struct import *import;

	TRY(progress_check(remote->transfer.progress, err));
	TRY(request_check_user(remote->transfer.catalog, request, &size, err));
	if (!size.bytes)
		return 0;
	TRY(find_import(remote, buffer, &import, err));
	remote->reaches[index] = size.reach;
	request->gpu = import->gpu;
	request->allocation = (size_t)(import - remote->imports);
	request->address = buffer->offset;
	/* So that a caller whose buffers cannot be used learns it before anything is read. */
	return request->allocation ? 0 : map_and_check(remote, index, err);
}

/* `prefetching`, which may be NULL, is cancelled once the transfer can take over. */
static int import_and_run(const struct transfer *transfer, const struct ckptfs_ioc_buffer *buffers,
			  struct progress *prefetching, struct ckptfs_error *err)
{
	CLEANUP(remote_free)
	struct remote remote = { .transfer = *transfer, .lock = PTHREAD_MUTEX_INITIALIZER };

	remote.requests = calloc(transfer->count, sizeof(*remote.requests));
	remote.imports = calloc(transfer->count, sizeof(*remote.imports));
	remote.reaches = calloc(transfer->count, sizeof(*remote.reaches));
	if (!remote.requests || !remote.imports || !remote.reaches)
		return error_no_memory(err);
	for (size_t i = 0; i < transfer->count; i++) {
		remote.requests[i] = transfer->requests[i];
		TRY(error_in_request(err, aim(&remote, i, &buffers[i], err), i));
	}
	if (prefetching)
		prefetching->cancelled = true;
	remote.transfer.requests = remote.requests;
	remote.transfer.find_base = find_base;
	return transfer_run(&remote.transfer, err);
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

int transfer_run_remote(const struct transfer *transfer, const struct ckptfs_ioc_buffer *buffers,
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
