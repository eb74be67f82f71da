#include "fs/fs.h"

static void note_interrupt(fuse_req_t req, void *arg)
{
	struct call *call = arg;

	(void)req;
	call->interrupted = true;
	call->progress.cancelled = true;
}

int fs_begin_call(fuse_req_t req, struct handle *handle, struct call *call,
		  struct ckptfs_error *err)
{
	struct fs *fs = fuse_req_userdata(req);

	TRY(call_begin(&fs->handles, handle, call, err));
	if (fs->stopping)
		call->progress.cancelled = true;
	fuse_req_interrupt_func(req, note_interrupt, call);
	return 0;
}

int fs_end_call(fuse_req_t req, struct call *call, int rc, struct ckptfs_error *err)
{
	struct fs *fs = fuse_req_userdata(req);

	fuse_req_interrupt_func(req, NULL, NULL);
	call_end(&fs->handles, call);
	if (rc == -ECANCELED && call->interrupted)
		return error_set(err, EINTR, "interrupted by a signal");
	if (rc == -ECANCELED && fs->stopping)
		return error_set(err, ENOTCONN, "%s: the mount is shutting down",
				 fs->rules.mountpoint);
	return rc;
}
