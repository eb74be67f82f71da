/*
 * A file as it was when a checkpoint was opened. Nothing is kept open: readers open it when they
 * need it and check that it is unchanged, so a deleted checkpoint frees its space at once.
 */
#pragma once

#include <ckptfs/ioctl.h>
#include <sys/stat.h>

#include "store/backend.h"

#define FILE_TAG_SIZE 104

/* One version of one file. Only its back end knows what `device` and `inode` stand for. */
struct file_id {
	uint64_t device, inode, size;
	int64_t mtime_ns, ctime_ns;
};

struct file {
	const char *path; /* absolute */
	struct file_id id;
	const struct backend *backend;
	struct crc_log *crc_log; /* if set, it is told of what the engine reads */
	char tag[FILE_TAG_SIZE]; /* how a server is asked for that version */
};

/* The path's last component. */
const char *file_name(const struct file *file);
/* Reports the errno of a call on the file. One that means that it is gone becomes -ESTALE. */
int file_failed(const struct file *file, int code, struct ckptfs_error *err);

struct file_range {
	const struct file *file;
	uint64_t offset, length;
};

/* Says that a parser will read these soon, so that storage is asked for all at once. */
void file_expect(struct io *io, const struct file_range *ranges, size_t count);

/* ---- Only for what is local by nature: the page cache, permissions and mounts ---- */

struct file_id file_id_of(const struct stat *status);
/* Whether that is the status of the same file, if perhaps of another version. */
bool file_is_same(const struct file *file, const struct stat *status);
/* open(2) for reading, which does not hang if the path names a FIFO. */
int file_open_path(const char *path);
/* Gives a file its `id`, and returns a descriptor. */
int file_identify(struct file *file, struct ckptfs_error *err);
/* -ESTALE unless the descriptor, or else what has its path now, is of this version. */
int file_check_fd(const struct file *file, int fd, struct ckptfs_error *err);
int file_check_place(const struct file *file, struct ckptfs_error *err);
/* Returns a descriptor; -ESTALE if the file changed or is gone, -ENOTSUP if it is remote. */
int file_open(const struct file *file, struct ckptfs_error *err);
/* Drops it from the page cache. */
int file_evict(const struct file *file, struct ckptfs_error *err);
/* 1 if the descriptor is in a ckptfs mount, whose answer is then in `version`; 0; or -errno. */
int mount_identify(int fd, struct ckptfs_ioc_version *version);
