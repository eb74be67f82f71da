/* A mounted source: what the FUSE operations share. */
#pragma once

#define FUSE_USE_VERSION 312

#include <fuse_lowlevel.h>

#include "fs/config.h"
#include "fs/handle.h"
#include "fs/prefill.h"

/* The kernel's own bound is 256 pages, which is more than a slot where pages have 64 KiB. */
#define MAX_READ ((unsigned)SLOT_SIZE)
#define MAX_BACKGROUND 256 /* read-ahead requests in flight, of all readers together */

struct fs {
	const struct mount_config *config;
	struct path_rules rules;
	struct engine *engine;
	struct sites *sites;
	struct nodes nodes;
	struct node *root;
	struct handles handles;
	struct prefills prefills;
	struct images images;
	struct fuse_session *session;
	atomic_bool stopping;
	bool greeted; /* the kernel's INIT has been accepted */
};

/* FUSE carries our pointers as numbers. */
static inline struct node *fs_node(const struct fs *fs, fuse_ino_t id)
{
	return id == FUSE_ROOT_ID ? fs->root :
				    (struct node *)id; // NOLINT(performance-no-int-to-ptr)
}

static inline struct handle *fs_handle(const struct fuse_file_info *info)
{
	return (struct handle *)info->fh; // NOLINT(performance-no-int-to-ptr)
}

/* Makes a signal to the request's caller cancel the call, until fs_end_call(). */
int fs_begin_call(fuse_req_t req, struct handle *handle, struct call *call,
		  struct ckptfs_error *err);
/* Yields `rc`, or -EINTR if that is why it was cancelled. */
int fs_end_call(fuse_req_t req, struct call *call, int rc, struct ckptfs_error *err);

void fs_ioctl(fuse_req_t req, fuse_ino_t id, unsigned command, void *address,
	      struct fuse_file_info *info, unsigned flags, const void *in, size_t in_size,
	      size_t out_size);
