/*
 * A back end is one kind of place where files lie. path.c has the table of them, and path.h, file.h
 * and io.h describe the calls of the same names.
 */
#pragma once

#include <sys/stat.h>
#include <sys/uio.h>

#include "base/options.h"
#include "store/span.h"

#define CLEAN_ROOM 24 /* by which `clean` may lengthen a path */

struct file;
struct file_range;
struct gpu;
struct io;
struct pages;

struct backend {
	const char *scheme; /* NULL for local paths */
	uint64_t gap;	    /* the largest that costs less to read than a further request does */
	bool is_local;	    /* its files are behind descriptors */
	bool is_far;	    /* each read waits for a server */
	bool is_immutable;  /* a path names one version for ever, and listings tell all */
	bool is_mount;	    /* whose daemon caches, counts, and names tensors in its messages */

	/* Paths. `clean` rewrites one in place. Without `pin`, a clean one is absolute. */
	int (*clean)(char *path, struct ckptfs_error *err);
	int (*pin)(const char *path, char **out, struct ckptfs_error *err);
	size_t (*top_len)(const char *path); /* of the part that has no parent */
	/* Appends a name, if paths spell some characters as %XX. */
	void (*encode)(struct buf *path, const char *name);
	int (*stat)(const struct backend *backend, const char *path, struct stat *status,
		    struct ckptfs_error *err);
	int (*list)(const struct backend *backend, const char *path, size_t limit,
		    struct string_list *names, struct ckptfs_error *err);
	void (*expect_files)(const struct backend *backend, const char *folder,
			     const struct string_list *names, next_range_fn *next);
	/* NULL where nothing can be written. */
	int (*remove)(const struct string_list *paths, struct ckptfs_error *err);

	/* Files. `place` makes the local path that stands for one, if that is not its own. */
	char *(*place)(const char *path);
	int (*find)(struct file *file, struct io *io, struct ckptfs_error *err);
	int (*recheck)(const struct file *file, struct ckptfs_error *err);
	void (*expect)(struct io *io, const struct file_range *ranges, size_t count);

	/* The file that is open in `io`. Without `check`, each read checks its version. */
	int (*open)(struct io *io, struct ckptfs_error *err);
	void (*close)(struct io *io);
	int (*check)(struct io *io, struct ckptfs_error *err);
	/* Reads the spans in io->queue, which the page cache lacks, and may use them up. */
	int (*read)(struct io *io, struct ckptfs_error *err);
	/* Reads any range within the file, for a parser. */
	int (*peek)(struct io *io, void *to, size_t len, uint64_t offset, struct ckptfs_error *err);

	/* The same, where it `is_local`. The first takes from `pages` those in the page cache. */
	void (*drop_resident)(struct io *io, uint64_t base, struct pages *pages);
	int (*scatter)(struct io *io, uint64_t offset, struct iovec *parts, int count, bool cold,
		       struct ckptfs_error *err);
	int (*read_to_gpu)(struct io *io, uint64_t offset, struct gpu *gpu, uint64_t address,
			   uint64_t length, struct ckptfs_error *err);
};

/* path_join(), path_join_to() and path_to_parent(), for a path of this back end. */
char *backend_join(const struct backend *backend, const char *folder, const char *name);
int backend_join_to(const struct backend *backend, struct string_list *paths, const char *folder,
		    const char *name, struct ckptfs_error *err);
bool backend_to_parent(const struct backend *backend, char *path);
