#include "fs/serve.h"

#include <stdio.h>
#include <sys/resource.h>
#include <sys/sysmacros.h>

#include "fs/keeper.h"
#include "fs/lookup.h"
#include "fs/loop.h"
#include "fs/mountpoint.h"
#include "fs/operations.h"
#include "fs/privileges.h"
#include "store/net/shelf.h"

#define READ_AHEAD_KB 1024 /* one request; more only makes a fault in a mapping read more */

static void fs_free(struct fs *fs)
{
	handles_free(&fs->handles);
	images_free(&fs->images);
	nodes_free(&fs->nodes);
	sites_free(fs->sites);
	engine_freep(&fs->engine);
	if (fs->session)
		fuse_session_destroy(fs->session);
}

static bool has_children(struct fs *fs)
{
	struct handle handle = { .node = fs->root };
	struct fuse_entry_param entry;
	struct entry_name name;
	int rc = lookup_children(&handle, NULL) < 0 ? 0 : -ENOENT;

	for (size_t i = 0; rc < 0; i++)
		rc = lookup_listed(fs, &handle, i, &name, &entry, NULL);
	listing_free(&handle.children);
	return rc;
}

/* Refuses a source that has nothing to show but an error. A folder may yet be filled. */
static int open_source(struct fs *fs, struct ckptfs_error *err)
{
	CLEANUP(snapshot_unrefp) struct snapshot *snapshot = NULL;
	const char *source = fs->config->source;
	struct resolved found;

	TRY(path_resolve(&fs->rules, source, NULL, &found, err));
	fs->root = node_get(&fs->nodes, fs->sites, NULL, "",
			    &(struct facts){ .audience = found.audience }, source);
	if (!fs->root)
		return error_no_memory(err);
	TRY(site_current(fs->root->site, &snapshot, err));
	if (!snapshot && !S_ISDIR(found.status.st_mode))
		return error_set(
			err, ENODATA,
			"%s: is neither a checkpoint nor a folder; for an index, mount its folder",
			source);
	if (snapshot && !snapshot->catalog && snapshot->error.code != EINPROGRESS &&
	    !has_children(fs))
		return error_set(err, snapshot->error.code, "%s", snapshot->error.message);
	return 0;
}

static int new_session(struct fs *fs, struct ckptfs_error *err)
{
	const struct mount_config *config = fs->config;
	CLEANUP(buf_free) struct buf options = { 0 };
	CLEANUP(fuse_opt_free_args) struct fuse_args args = { 0 };
	char *argv[] = { "ckptfs", "-o", NULL, NULL };

	buf_printf(&options,
		   "ro,nosuid,nodev,max_read=%u,%s%ssubtype=" MOUNT_SUBTYPE ",fsname=", MAX_READ,
		   config->allow_other ? "allow_other,default_permissions," : "",
		   config->noexec ? "noexec," : "");
	for (const char *at = config->source; *at; at++)
		buf_printf(&options, "%s%c", *at == ',' || *at == '\\' ? "\\" : "", *at);
	TRY(buf_check(&options, err));
	argv[2] = options.data;
	args = (struct fuse_args)FUSE_ARGS_INIT(3, argv);
	fs->session = fuse_session_new(&args, &fs_operations, sizeof(fs_operations), fs);
	return fs->session ? 0 : error_set(err, EINVAL, "libfuse could not start a session");
}

/* The kernel resets read-ahead when INIT is answered, and only root may raise it afterwards. */
static int greet_kernel(struct fs *fs, struct ckptfs_error *err)
{
	struct fuse_buf request = { 0 };
	int rc = fuse_session_receive_buf(fs->session, &request);
	AUTO_CLOSE int setting = -1;
	struct statx status;
	char path[64];

	if (rc > 0 && fs->config->passthrough)
		rc = passthrough_answer_init(fs->session, &request);
	else if (rc > 0)
		fuse_session_process_buf(fs->session, &request);
	free(request.mem);
	if (rc < 0 || !fs->greeted || fuse_session_exited(fs->session))
		return error_set(err, EIO, "%s: the mount ended as it began", fs->rules.mountpoint);
	/* Asking for nothing sends us no request. */
	if (statx(AT_FDCWD, fs->rules.mountpoint, AT_STATX_DONT_SYNC, 0, &status))
		return error_set(err, errno, "%s: %m", fs->rules.mountpoint);
	fs->rules.device = makedev(status.stx_dev_major, status.stx_dev_minor);
	fs->prefills.device = fs->rules.device;
	snprintf(path, sizeof(path), "/sys/class/bdi/%u:%u/read_ahead_kb", status.stx_dev_major,
		 status.stx_dev_minor);
	setting = open(path, O_WRONLY | O_CLOEXEC);
	if (setting >= 0)
		dprintf(setting, "%d\n", READ_AHEAD_KB);
	return 0;
}

/*
 * Ends the connection, which leaves the mount dead wherever it is by now. libfuse would go on to
 * unmount the path, even if that leads to a later mount or to the filesystem below, unless its
 * descriptor polls as broken. A pipe without a reader does.
 */
static void disconnect(struct fuse_session *session)
{
	int ends[2];

	if (!pipe2(ends, O_CLOEXEC)) {
		dup3(ends[1], fuse_session_fd(session), O_CLOEXEC);
		close(ends[0]);
		close(ends[1]);
	}
	fuse_session_unmount(session);
}

static int mount_and_loop(struct fs *fs, void (*ready)(void *arg), void *arg,
			  struct ckptfs_error *err)
{
	const char *path = fs->rules.mountpoint;
	struct keeper keeper = { 0 };
	int rc, cleared = 1;

	if (fuse_session_mount(fs->session, path))
		return error_set(err, EIO, "%s: cannot mount there", path);
	rc = greet_kernel(fs, err);
	if (rc == 0 && fs->config->passthrough)
		rc = images_start(&fs->images, fs->session, &fs->nodes, fs->config->passthrough,
				  err);
	if (rc == 0)
		rc = keeper_start(fs, &keeper, err);
	if (rc == 0)
		rc = privileges_drop(fs->config, err);
	if (rc == 0)
		rc = loop_run(fs, ready, arg, err);
	disconnect(fs->session);
	if (!keeper.pid || !keeper_dismiss(&keeper))
		cleared = mountpoint_clear(path, rc < 0 ? NULL : err);
	if (rc == LOOP_DISCONNECTED && cleared > 0)
		return error_set(err, ECONNABORTED, "%s: the kernel aborted the mount", path);
	return rc < 0 ? rc : MIN(cleared, 0);
}

/* The usual soft limit is there for select(), which nothing here uses. */
static void raise_file_limit(void)
{
	struct rlimit limit;

	if (!getrlimit(RLIMIT_NOFILE, &limit))
		setrlimit(RLIMIT_NOFILE, &(struct rlimit){ limit.rlim_max, limit.rlim_max });
}

int serve(const struct mount_config *config, void (*ready)(void *arg), void *arg,
	  struct ckptfs_error *err)
{
	CLEANUP(fs_free)
	struct fs fs = {
		.config = config,
		.rules = { .mountpoint = config->mountpoint,
			   .source = config->source,
			   .assets = config->options->assets,
			   .shared = config->allow_other },
		.nodes.lock = PTHREAD_MUTEX_INITIALIZER,
		.handles.lock = PTHREAD_MUTEX_INITIALIZER,
		.prefills = { .mountpoint = config->mountpoint, .lock = PTHREAD_MUTEX_INITIALIZER },
		.images = { .lock = PTHREAD_MUTEX_INITIALIZER, .filled = PTHREAD_COND_INITIALIZER },
	};

	raise_file_limit();
	TRY(mountpoint_prepare(config->mountpoint, err));
	TRY(engine_new(&config->options->engine,
		       ENGINE_DAEMON | (config->keep_gpu ? ENGINE_KEEP_GPU : 0), &fs.engine, err));
	fs.prefills.engine = fs.engine;
	fs.sites = sites_new(config->options, &fs.rules, fs.engine->pool);
	if (!fs.sites)
		return error_no_memory(err);
	TRY(privileges_suspend(config, err));
	TRY(open_source(&fs, err));
	TRY(shelf_check(config->options->engine.cache_dir, err));
	TRY(privileges_resume(config, err));
	TRY(new_session(&fs, err));
	loop_hold_signals();
	return mount_and_loop(&fs, ready, arg, err);
}
