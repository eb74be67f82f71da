#include "fs/operations.h"

#include <signal.h>

#include "fs/lookup.h"

/* Whoever has read this much of a shard probably wants the rest. */
#define PREFILL_AFTER (16 * MIB)

/* What a program is told of a failure. If that cannot carry the reason, the log gets it. */
static int errno_for(int rc, const struct ckptfs_error *err, bool log)
{
	if (rc == -ENOENT || rc == -ESTALE || rc == -EINTR || rc == -ELOOP)
		return -rc;
	if (log)
		fuse_log(FUSE_LOG_ERR, "%s\n", err->message);
	return rc == -ENOMEM || rc == -EACCES || rc == -EDQUOT ? -rc : EIO;
}

/* If a file of the source led us here after all, answering could mean waiting for ourselves. */
static int refuse_own_thread(fuse_req_t req, const struct node *node)
{
	const struct fs *fs = fuse_req_userdata(req);
	pid_t thread = fuse_req_ctx(req)->pid;

	if (node->facts.entry.kind != KIND_PLACE && kind_is_folder(node->facts.entry.kind))
		return 0;
	if (prefills_include(&fs->prefills, thread))
		return 0;
	return thread > 0 && !tgkill(getpid(), thread, 0) ? -ELOOP : 0;
}

static void fs_init(void *arg, struct fuse_conn_info *connection)
{
	struct fs *fs = arg;

	fs->greeted = true;
	/* A node's bytes never change. */
	connection->want &= ~(unsigned)FUSE_CAP_AUTO_INVAL_DATA;
	/* Or one slow lookup holds up the others in its folder. libfuse 3.14 ignores this. */
	connection->want |= connection->capable & FUSE_CAP_PARALLEL_DIROPS;
	connection->max_read = MAX_READ;
	connection->max_background = MAX_BACKGROUND;
	connection->congestion_threshold = MAX_BACKGROUND;
}

static void fs_lookup(fuse_req_t req, fuse_ino_t parent, const char *name)
{
	struct fs *fs = fuse_req_userdata(req);
	struct fuse_entry_param entry;
	struct ckptfs_error err;
	int rc = refuse_own_thread(req, fs_node(fs, parent));

	if (rc == 0)
		rc = lookup_name(fs, fs_node(fs, parent), name, &entry, &err);
	if (rc < 0)
		fuse_reply_err(req, errno_for(rc, &err, true));
	else if (fuse_reply_entry(req, &entry))
		node_put(&fs->nodes, fs_node(fs, entry.ino), 1);
}

static void fs_forget(fuse_req_t req, fuse_ino_t id, uint64_t count)
{
	struct fs *fs = fuse_req_userdata(req);

	node_put(&fs->nodes, fs_node(fs, id), count);
	fuse_reply_none(req);
}

static void fs_getattr(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info)
{
	struct fs *fs = fuse_req_userdata(req);
	const struct node *node = fs_node(fs, id);
	struct ckptfs_error err;
	struct facts facts;
	int rc = lookup_facts(fs, node, &facts, &err);
	struct stat status = lookup_stat(node->inode, &facts);

	(void)info;
	if (rc < 0)
		fuse_reply_err(req, errno_for(rc, &err, true));
	else
		fuse_reply_attr(req, &status, lookup_attr_timeout(fs, node));
}

/* The node keeps the first text that was made, so that its size and bytes never change again. */
static int work_out_stats(fuse_req_t req, struct handle *handle, struct ckptfs_error *err)
{
	CLEANUP(view_freep) struct view *text = NULL;
	struct fs *fs = fuse_req_userdata(req);
	struct node *node = handle->node;
	struct call call = { 0 };
	int rc;

	TRY(fs_begin_call(req, handle, &call, err));
	rc = directory_stats(handle->snapshot, fs->engine, node->facts.entry, &call.progress, &text,
			     err);
	if (rc == 0 && atomic_compare_exchange_strong(&node->stats, &(struct view *){ NULL }, text))
		text = NULL;
	return fs_end_call(req, &call, rc, err);
}

/*
 * The kernel was told a size of 0, which sendfile() and mmap() obey. Storing the text raises it.
 * That is done once, before any open is answered: later it could wait for a page that is being
 * read, and a daemon that was killed just then would never exit.
 */
static int open_stats(fuse_req_t req, struct handle *handle, struct ckptfs_error *err)
{
	static pthread_mutex_t storing = PTHREAD_MUTEX_INITIALIZER;
	CLEANUP(buf_free) struct buf text = { 0 };
	struct fs *fs = fuse_req_userdata(req);
	struct node *node = handle->node;
	struct fuse_bufvec data;
	int rc;

	if (!node->stats)
		TRY(work_out_stats(req, handle, err));
	handle->content.view = node->stats;
	LOCKED(&storing);
	if (node->was_stored)
		return 0;
	TRY(view_read_all(node->stats, fs->engine, &text, err));
	data = FUSE_BUFVEC_INIT(text.len);
	data.buf[0].mem = text.data;
	rc = fuse_lowlevel_notify_store(fs->session, (fuse_ino_t)node, 0, &data, 0);
	node->was_stored = rc == 0;
	return rc < 0 ? error_set(err, -rc, "stats/%s: %s", node->name, strerror(-rc)) : 0;
}

/* A signal only ends the wait for the image, since programs expect no EINTR from opening a file. */
static int open_image(fuse_req_t req, struct handle *handle, bool may_wait,
		      struct ckptfs_error *err)
{
	struct fs *fs = fuse_req_userdata(req);
	struct call call = { 0 };
	int rc;

	may_wait = may_wait && fs_begin_call(req, handle, &call, err) == 0;
	if (!may_wait)
		call.progress.cancelled = true;
	rc = image_open(&fs->images, handle->node, handle->content.view, fs->engine, &call.progress,
			&handle->image, err);
	return may_wait ? fs_end_call(req, &call, rc, err) : rc;
}

static int open_model_file(fuse_req_t req, struct handle *handle, int flags,
			   struct ckptfs_error *err)
{
	struct fs *fs = fuse_req_userdata(req);
	bool is_prefill = prefills_include(&fs->prefills, fuse_req_ctx(req)->pid);

	if (images_cover(&fs->images, handle->node->facts.size))
		TRY(open_image(req, handle, !is_prefill, err));
	/* Rows are joined faster in a stream's windows than for a prefill's small, mixed reads. */
	handle->wants_prefill = !handle->image.backing && !is_prefill && !(flags & O_DIRECT) &&
				view_has_whole_rows(handle->content.view);
	return 0;
}

static int open_node(fuse_req_t req, struct handle *handle, struct fuse_file_info *info,
		     struct ckptfs_error *err)
{
	struct fs *fs = fuse_req_userdata(req);
	const struct node *node = handle->node;
	enum kind kind = node->facts.entry.kind;
	struct view_stream *stream;

	TRY(refuse_own_thread(req, node));
	TRY(lookup_current(fs, node, &handle->snapshot, err));
	info->fh = (uint64_t)handle;
	info->keep_cache = kind != KIND_PLACE;
	info->noflush = true;
	if (kind_is_folder(kind)) {
		info->cache_readdir = info->keep_cache;
		return 0;
	}
	TRY(kind == KIND_STAT ? open_stats(req, handle, err) :
				directory_content(handle->snapshot, fs->engine, node->facts.entry,
						  node->name, &handle->content, err));
	/* The flag rules out MAP_SHARED, and a caller's O_DIRECT works without it. */
	info->direct_io = kind == KIND_DATA;
	TRY(view_stream_new(handle->content.view, fs->engine,
			    info->direct_io || info->flags & O_DIRECT ? KEEP_CACHED : KEEP_NOTHING,
			    &stream, err));
	handle_set_stream(&fs->handles, handle, stream);
	return kind == KIND_MODEL_FILE ? open_model_file(req, handle, info->flags, err) : 0;
}

static int reply_open(fuse_req_t req, const struct fuse_file_info *info)
{
	int backing = fs_handle(info)->image.backing;

	return backing ? passthrough_reply_open(req, info->fh, backing) :
			 fuse_reply_open(req, info);
}

static void close_handle(struct fs *fs, struct handle *handle)
{
	prefill_cancel(&fs->prefills, handle);
	image_close(&fs->images, &handle->image);
	handle_free(&fs->handles, handle);
}

static void fs_open(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info)
{
	struct fs *fs = fuse_req_userdata(req);
	uid_t uid = fuse_req_ctx(req)->uid;
	struct handle *handle = NULL;
	struct ckptfs_error err;
	int rc = handle_new(&fs->handles, fs_node(fs, id), uid, config_is_owner(fs->config, uid),
			    &handle, &err);

	if (rc == 0)
		rc = open_node(req, handle, info, &err);
	if (rc < 0)
		fuse_reply_err(req, errno_for(rc, &err, rc != -EDQUOT));
	if ((rc < 0 || reply_open(req, info)) && handle)
		close_handle(fs, handle);
}

static void fs_release(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info)
{
	(void)id;
	close_handle(fuse_req_userdata(req), fs_handle(info));
	fuse_reply_err(req, 0);
}

static int send_bytes(void *req, const struct iovec *parts, int count)
{
	fuse_reply_iov(req, parts, count);
	return 0;
}

static void consider_prefill(struct fs *fs, struct handle *handle, uint64_t offset, uint64_t size)
{
	const struct node *node = handle->node;
	uint64_t before = atomic_fetch_add(&handle->asked, size);
	struct prefill_order order;

	if (!before)
		handle->disk_before = fs->engine->tally.disk;
	if (before < PREFILL_AFTER)
		return;
	order = (struct prefill_order){ .reader = handle,
					.inode = node->inode,
					.size = node->facts.size,
					.position = offset + size,
					.asked = before,
					.disk_before = handle->disk_before };
	if (!lookup_path(node, order.path) || !prefill_start(&fs->prefills, &order))
		handle->wants_prefill = false;
}

static void fs_read(fuse_req_t req, fuse_ino_t id, size_t size, off_t offset,
		    struct fuse_file_info *info)
{
	struct fs *fs = fuse_req_userdata(req);
	struct handle *handle = fs_handle(info);
	struct ckptfs_error err;
	int rc;

	(void)id;
	handle->node->was_read = true;
	if (handle->wants_prefill)
		consider_prefill(fs, handle, (uint64_t)offset, size);
	pthread_rwlock_rdlock(&handle->reading);
	rc = view_stream_read(handle->stream, (uint64_t)offset, size, send_bytes, req, &err);
	pthread_rwlock_unlock(&handle->reading);
	if (rc < 0)
		fuse_reply_err(
			req, errno_for(rc, &err, handle_note_failure(&fs->handles, handle, &err)));
}

/* Position 0 is "." and 1 is "..". */
static int next_listed(struct fs *fs, struct handle *handle, size_t position,
		       struct entry_name *name, struct fuse_entry_param *entry,
		       struct ckptfs_error *err)
{
	const struct node *node = handle->node;

	/* A file server opens the directory anew for each part of a listing, and seeks. */
	if (node->facts.entry.kind == KIND_PLACE && (!position || !handle->children.path))
		TRY(lookup_children(handle, err));
	if (position >= 2)
		return lookup_listed(fs, handle, position - 2, name, entry, err);
	if (position == 1 && node->parent)
		node = node->parent;
	*name = position ? (struct entry_name){ ".." } : (struct entry_name){ "." };
	*entry = (struct fuse_entry_param){ .attr = { .st_ino = node->inode, .st_mode = S_IFDIR } };
	return 1;
}

static void fs_readdirplus(fuse_req_t req, fuse_ino_t id, size_t size, off_t position,
			   struct fuse_file_info *info)
{
	struct fs *fs = fuse_req_userdata(req);
	AUTO_FREE char *reply = malloc(size);
	struct ckptfs_error err;
	int rc = reply ? 1 : error_no_memory(&err);
	size_t used = 0;

	(void)id;
	while (rc > 0 || rc == -ENOENT) {
		struct fuse_entry_param entry;
		struct entry_name name;
		size_t needed;

		rc = next_listed(fs, fs_handle(info), (size_t)position++, &name, &entry, &err);
		if (rc <= 0)
			continue;
		needed = fuse_add_direntry_plus(req, reply + used, size - used, name.text, &entry,
						position);
		if (needed > size - used) {
			if (entry.ino)
				node_put(&fs->nodes, fs_node(fs, entry.ino), 1);
			break;
		}
		used += needed;
	}
	/* The entries so far hold references. A lasting failure comes up again in the next call. */
	if (rc < 0 && !used)
		fuse_reply_err(req, errno_for(rc, &err, true));
	else
		fuse_reply_buf(req, reply, used);
}

const struct fuse_lowlevel_ops fs_operations = {
	.init = fs_init,
	.lookup = fs_lookup,
	.forget = fs_forget,
	.getattr = fs_getattr,
	.open = fs_open,
	.read = fs_read,
	.release = fs_release,
	.opendir = fs_open,
	.readdirplus = fs_readdirplus,
	.releasedir = fs_release,
	.ioctl = fs_ioctl,
};
