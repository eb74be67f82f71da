/* The ioctls of ckptfs/ioctl.h. */
#include "catalog/build.h"
#include "client/bypass.h"
#include "engine/ipc.h"
#include "engine/warm.h"
#include "fs/lookup.h"

/* Each argument that comes with a message begins with its result. */
union argument {
	struct ckptfs_ioc_result result;
	struct ckptfs_ioc_load load;
	struct ckptfs_ioc_add add;
	struct ckptfs_ioc_run run;
	struct ckptfs_ioc_version version;
	struct ckptfs_ioc_progress progress;
	struct ckptfs_ioc_status status;
	struct ckptfs_ioc_source source;
};

_Static_assert(sizeof(union argument) <= _IOC_SIZEMASK, "the size is part of the ioctl's number");
_Static_assert(CKPTFS_IOC_MAX_DIMS == CKPTFS_MAX_DIMS, "requests have room for any tensor");
_Static_assert(CKPTFS_IOC_PATH_URING == PATH_URING && CKPTFS_IOC_PATH_PREAD == PATH_PREAD &&
		       CKPTFS_IOC_PATH_DIRECT == PATH_DIRECT &&
		       CKPTFS_IOC_PATH_BUFFERED == PATH_BUFFERED &&
		       CKPTFS_IOC_PATH_UNPINNED == PATH_UNPINNED &&
		       CKPTFS_IOC_PATH_CUFILE == PATH_CUFILE,
	       "the engine's paths are passed on as they are");

struct caller {
	struct fs *fs;
	fuse_req_t req;
	struct handle *handle;
	const struct catalog *catalog; /* the handle's, or NULL */
	struct tally tally;
};

static int need_checkpoint(const struct caller *caller, struct ckptfs_error *err)
{
	const struct handle *handle = caller->handle;

	if (handle->node->facts.entry.kind != KIND_PLACE || !handle->snapshot)
		return error_set(err, EINVAL, "the handle is not a checkpoint's directory");
	return 0;
}

static int need_catalog(const struct caller *caller, struct ckptfs_error *err)
{
	if (!caller->catalog)
		return error_set(err, EBADMSG, "the checkpoint cannot be read: see its ERROR file");
	return 0;
}

static int need_owner(const struct caller *caller, const struct ckptfs_ioc_run *run,
		      struct ckptfs_error *err)
{
	if (!config_is_owner(caller->fs->config, fuse_req_ctx(caller->req)->uid))
		return error_set(err, EPERM, "only the mount's owner may warm or evict");
	if (run->flags)
		return error_set(err, EINVAL, "WARM and EVICT take no flags");
	TRY(check_run_flags(0, run->reserved, err));
	return need_checkpoint(caller, err);
}

/* Whoever is turned away reads the files instead, and the kernel decides. */
static int may_upload(const struct caller *caller, struct ckptfs_error *err)
{
	const struct fuse_ctx *who = fuse_req_ctx(caller->req);
	const struct handle *handle = caller->handle;
	struct facts place;

	if (config_is_owner(caller->fs->config, who->uid))
		return 0;
	/* An IPC handle does not prove that its sender owns the memory. */
	if (geteuid() == 0)
		return error_set(err, ENODEV, "a daemon that runs as root uploads for root only");
	/* Opening a directory, unlike opening a file, shows no right to the tensors. */
	if (!kind_is_folder(handle->node->facts.entry.kind) ||
	    (caller->catalog && lookup_facts(caller->fs, handle->node, &place, NULL) == 0 &&
	     audience_admits(&place.audience, who->uid, who->gid) &&
	     audience_admits(&handle->snapshot->audience, who->uid, who->gid)))
		return 0;
	return error_set(err, ENODEV, "the daemon cannot tell that user %u may read the checkpoint",
			 who->uid);
}

static int upload(struct caller *caller, const struct request_list *list, uint32_t flags,
		  struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *cuts = NULL;
	struct call call = { .progress.total = list->bytes };
	struct transfer transfer = { .engine = caller->fs->engine,
				     .catalog = caller->catalog,
				     .count = list->requests.count,
				     .keep = KEEP_CACHED,
				     .progress = &call.progress,
				     .tally = &caller->tally };
	int rc;

	TRY(may_upload(caller, err));
	if (transfer.count)
		TRY(snapshot_check(caller->handle->snapshot, &caller->fs->rules, err));
	TRY(catalog_new(caller->catalog->path, NULL, &cuts, err));
	TRY(request_list_resolve(list, cuts, &transfer.requests, err));
	TRY(fs_begin_call(caller->req, caller->handle, &call, err));
	rc = transfer_run_imported(&transfer, list->buffers.items, flags & CKPTFS_IOC_RELEASE_GPU,
				   err);
	return fs_end_call(caller->req, &call, rc, err);
}

static int ioctl_load(struct caller *caller, const struct ckptfs_ioc_load *load,
		      struct ckptfs_error *err)
{
	CLEANUP(request_list_free) struct request_list list = { 0 };
	const struct node *node = caller->handle->node;
	struct entry file = node->facts.entry;
	struct box box;

	if (file.kind != KIND_TENSOR && file.kind != KIND_BOX)
		return error_set(err, EINVAL, "LOAD is for the files under tensors/ and chunks/");
	TRY(need_catalog(caller, err));
	TRY(directory_box(caller->handle->snapshot, file, node->name, &box, err));
	TRY(request_list_load(&list, caller->catalog, caller->catalog->tensors.items[file.index],
			      &box, load, err));
	return upload(caller, &list, load->flags, err);
}

static int ioctl_add(struct caller *caller, const struct ckptfs_ioc_add *add,
		     struct ckptfs_error *err)
{
	struct handle *handle = caller->handle;

	/* First, as even a refused request tells of the tensors. */
	TRY(may_upload(caller, err));
	TRY(handle_hold(&caller->fs->handles, handle, HELD_REQUESTS,
			handle->list.requests.count + MIN(add->count, CKPTFS_IOC_BATCH), err));
	return request_list_add(&handle->list, caller->catalog, add, err);
}

static int ioctl_run(struct caller *caller, const struct ckptfs_ioc_run *run,
		     struct ckptfs_error *err)
{
	int rc = check_run_flags(run->flags, run->reserved, err);

	if (rc == 0)
		rc = upload(caller, &caller->handle->list, run->flags, err);
	if (rc != -EINTR)
		request_list_free(&caller->handle->list);
	return rc;
}

static int use_list(struct caller *caller, unsigned command, const union argument *argument,
		    struct ckptfs_error *err)
{
	struct handle *handle = caller->handle;
	int rc;

	TRY(need_checkpoint(caller, err));
	TRY(need_catalog(caller, err));
	if (atomic_exchange(&handle->busy, true))
		return error_set(err, EBUSY, "another ADD or RUN is under way on this handle");
	rc = command == CKPTFS_IOC_ADD ? ioctl_add(caller, &argument->add, err) :
					 ioctl_run(caller, &argument->run, err);
	handle_hold(&caller->fs->handles, handle, HELD_REQUESTS, handle->list.requests.count, NULL);
	handle->busy = false;
	return rc;
}

static int ioctl_warm(struct caller *caller, struct ckptfs_error *err)
{
	struct engine *engine = caller->fs->engine;
	uint64_t generation = caller->catalog->generation;
	bool was_held = pool_status(engine->pool, generation).held;
	struct call call = { 0 };
	int rc;

	TRY(fs_begin_call(caller->req, caller->handle, &call, err));
	rc = warm_checkpoint(engine, caller->catalog, KEEP_HELD, &call.progress, &caller->tally,
			     err);
	/* Nothing would ever evict a generation that has ended meanwhile. */
	if (rc == 0)
		rc = catalog_check(caller->catalog, err);
	if (rc < 0 && (!was_held || rc == -ESTALE))
		pool_evict(engine->pool, generation);
	return fs_end_call(caller->req, &call, rc, err);
}

static bool may_have_pages(void *caller, const struct node *node)
{
	return node->was_read && node->site == ((struct caller *)caller)->handle->node->site;
}

static void drop_pages(void *caller, struct node *node)
{
	node->was_read = false;
	fuse_lowlevel_notify_inval_inode(((struct caller *)caller)->fs->session, (fuse_ino_t)node,
					 0, 0);
}

/* It is a call because dropping pages waits for the reads that are filling them. */
static int ioctl_evict(struct caller *caller, struct ckptfs_error *err)
{
	struct fs *fs = caller->fs;
	struct call call = { 0 };
	int rc;

	if (caller->catalog)
		pool_evict(fs->engine->pool, caller->catalog->generation);
	images_drop(&fs->images, caller->handle->node->site, UINT64_MAX);
	TRY(fs_begin_call(caller->req, caller->handle, &call, err));
	rc = progress_check(&call.progress, err);
	if (rc == 0)
		rc = nodes_each(&fs->nodes, may_have_pages, drop_pages, caller, err);
	return fs_end_call(caller->req, &call, rc, err);
}

static struct ckptfs_ioc_version ioctl_version(const struct caller *caller)
{
	bool at_hand = engine_has_gpu_at_hand(caller->fs->engine);

	return (struct ckptfs_ioc_version){
		.signature = CKPTFS_IOC_SIGNATURE,
		.abi = CKPTFS_IOC_ABI,
		.features = (need_checkpoint(caller, NULL) ? 0 : CKPTFS_IOC_IS_CHECKPOINT) |
			    (may_upload(caller, NULL) ? 0 : CKPTFS_IOC_CAN_UPLOAD) |
			    (at_hand ? CKPTFS_IOC_GPU_AT_HAND : 0),
		.generation = caller->catalog ? caller->catalog->generation : 0,
	};
}

static struct ckptfs_ioc_status ioctl_status(const struct caller *caller)
{
	struct fs *fs = caller->fs;
	struct engine *engine = fs->engine;
	struct pool_status all = pool_status(engine->pool, 0), own = { 0 };

	if (caller->catalog)
		own = pool_status(engine->pool, caller->catalog->generation);
	return (struct ckptfs_ioc_status){
		.checkpoint_cached = own.cached,
		.checkpoint_held = own.held,
		.cache_limit = all.limit,
		.cached = all.cached,
		.held = all.held,
		.mapped = all.mapped,
		.pinned = all.pinned,
		.disk_bytes = engine->tally.disk,
		.page_cache_bytes = engine->tally.page_cache,
		.cache_bytes = engine->tally.cache,
		.delivered_bytes = engine->tally.delivered,
		.uploaded_bytes = engine->tally.uploaded,
		.slots_in_use = all.slots_in_use,
		.running_loads = handles_held(&fs->handles, HELD_CALLS),
		.queued_requests = handles_held(&fs->handles, HELD_REQUESTS),
		.open_gpus = gpus_count(engine->gpus),
		.open_handles = handles_held(&fs->handles, HELD_HANDLES),
		.open_checkpoints = sites_open_catalogs(fs->sites),
		.nodes = nodes_count(&fs->nodes),
		.paths = engine->tally.paths,
		.passthrough = images_bytes(&fs->images),
	};
}

static int dispatch(struct caller *caller, unsigned command, union argument *argument,
		    struct ckptfs_error *err)
{
	switch (command) {
	case CKPTFS_IOC_VERSION:
		argument->version = ioctl_version(caller);
		return 0;
	case CKPTFS_IOC_STATUS:
		argument->status = ioctl_status(caller);
		return 0;
	case CKPTFS_IOC_SOURCE:
		TRY(need_checkpoint(caller, err));
		TRY(need_catalog(caller, err));
		bypass_offer(caller->fs->engine, caller->catalog, &argument->source);
		return 0;
	case CKPTFS_IOC_PROGRESS:
		argument->progress = calls_progress(&caller->fs->handles, caller->handle);
		return 0;
	case CKPTFS_IOC_CANCEL:
		calls_cancel(&caller->fs->handles, caller->handle);
		return 0;
	case CKPTFS_IOC_EXPLAIN:
		return handle_failure(&caller->fs->handles, caller->handle, err);
	case CKPTFS_IOC_LOAD:
		return ioctl_load(caller, &argument->load, err);
	case CKPTFS_IOC_ADD:
	case CKPTFS_IOC_RUN:
		return use_list(caller, command, argument, err);
	case CKPTFS_IOC_WARM:
		TRY(need_owner(caller, &argument->run, err));
		TRY(need_catalog(caller, err));
		return ioctl_warm(caller, err);
	case CKPTFS_IOC_EVICT:
		TRY(need_owner(caller, &argument->run, err));
		return ioctl_evict(caller, err);
	default:
		return -ENOTTY;
	}
}

static void fill_result(struct ckptfs_ioc_result *result, const struct tally *tally,
			const struct ckptfs_error *failure)
{
	*result = (struct ckptfs_ioc_result){
		.bytes = tally->delivered,
		.disk_bytes = tally->disk,
		.page_cache_bytes = tally->page_cache,
		.cache_bytes = tally->cache,
		.request = failure ? failure->request : -1,
		.flags = (tally->paths & PATH_UNPINNED ? CKPTFS_IOC_UNPINNED : 0) |
			 (tally->paths & PATH_CUFILE ? CKPTFS_IOC_CUFILE : 0) |
			 (tally->paths & PATH_GPU_DECODED ? CKPTFS_IOC_GPU_DECODED : 0) |
			 (tally->paths & PATH_NO_KERNEL ? CKPTFS_IOC_NO_KERNEL : 0),
	};
	if (failure)
		memcpy(result->message, failure->message,
		       strnlen(failure->message, sizeof(result->message) - 1));
}

void fs_ioctl(fuse_req_t req, fuse_ino_t id, unsigned command, void *address,
	      struct fuse_file_info *info, unsigned flags, const void *in, size_t in_size,
	      size_t out_size)
{
	struct caller caller = { .fs = fuse_req_userdata(req),
				 .req = req,
				 .handle = fs_handle(info) };
	struct ckptfs_error err = { .request = -1 };
	union argument argument = { 0 };
	int rc = -ENOTTY;

	(void)id, (void)address, (void)flags;
	/* The kernel takes both sizes from the command's number, which dispatch() checks. */
	if (caller.handle && _IOC_TYPE(command) == CKPTFS_IOC_TYPE && in_size <= sizeof(argument)) {
		if (in_size)
			memcpy(&argument, in, in_size);
		if (caller.handle->snapshot)
			caller.catalog = caller.handle->snapshot->catalog;
		rc = dispatch(&caller, command, &argument, &err);
	}
	if (rc == -ENOTTY) {
		fuse_reply_err(req, ENOTTY);
		return;
	}
	if (in_size || command == CKPTFS_IOC_EXPLAIN)
		fill_result(&argument.result, &caller.tally, rc < 0 ? &err : NULL);
	/* Unlike an error reply, a negative result sets errno and also carries the message. */
	fuse_reply_ioctl(req, rc, &argument, in_size ? sizeof(argument.result) : out_size);
}
