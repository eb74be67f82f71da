/*
 * A file as it was when a checkpoint was opened. No descriptor is kept: readers open it when they
 * need it and check that it is unchanged, so a deleted checkpoint frees its space at once.
 */
#pragma once

#include <sys/stat.h>

#include "base/error.h"

struct file_id {
	uint64_t device, inode, size;
	int64_t mtime_ns, ctime_ns;
};

struct file {
	const char *path; /* absolute */
	struct file_id id;
	const struct backend *backend;
	struct crc_log *crc_log; /* if set, it is told of what the engine reads */
};

/* A ckptfs mount's daemon caches and counts, so reading its files is a plain pread. */
extern const struct backend backend_local, backend_mount;

struct file_id file_id_of(const struct stat *status);
/* The path's last component. */
const char *file_name(const struct file *file);

/* open(2) for reading, which does not hang if the path names a FIFO. */
int file_open_path(const char *path);
/* Reports the errno of a call on the file. One that means that it is gone becomes -ESTALE. */
int file_failed(const struct file *file, int code, struct ckptfs_error *err);
/* Opens the file for reading and returns the descriptor; -ESTALE if it changed or is gone. */
int file_open(const struct file *file, struct ckptfs_error *err);
/* -ESTALE unless the open file is unchanged. Call it after reading and before trusting bytes. */
int file_check(const struct file *file, int fd, struct ckptfs_error *err);
/* The same for whatever has the file's path now. */
int file_check_path(const struct file *file, struct ckptfs_error *err);
/* Reads exactly `len` bytes, through short reads and EINTR. */
int file_read(const struct file *file, int fd, void *to, size_t len, uint64_t offset,
	      struct ckptfs_error *err);

/* What a parser reads through: a file, a range of one, or memory from a test or fuzzer. */
struct source {
	const char *name; /* for messages */
	uint64_t size;
	/* The range lies within `size`: call it through source_read(). */
	int (*read)(const struct source *source, void *to, size_t len, uint64_t offset,
		    struct ckptfs_error *err);
	const void *data; /* for `read` */
	int fd;
};

struct source source_of_file(const struct file *file, int fd);
struct source source_of_memory(const char *name, const void *data, size_t size);
/* -EBADMSG, saying that the source is cut short, if the range runs past its end. */
int source_read(const struct source *source, void *to, size_t len, uint64_t offset,
		struct ckptfs_error *err);
