/* A back end is one kind of place where files lie. path.h and file.h describe most of its calls. */
#pragma once

#include "store/io.h"
#include "store/path.h"

#define CLEAN_ROOM 24 /* by which `clean` may lengthen a path */

struct backend {
	const char *scheme; /* NULL for local paths */
	uint64_t gap;	    /* the largest that costs less to read than a further request does */
	bool is_far;	    /* each read waits for a server */
	bool is_encoded;    /* its paths spell some characters as %XX */
	bool is_mount;	    /* whose daemon caches, counts, and names tensors in its messages */

	/* Paths. `clean` rewrites one in place. Without `pin`, a clean one is absolute. */
	int (*clean)(char *path, struct ckptfs_error *err);
	int (*pin)(const char *path, char **out, struct ckptfs_error *err);
	size_t (*top_len)(const char *path); /* of the part that has no parent */
	int (*stat)(const char *path, struct stat *status, struct ckptfs_error *err);
	int (*list)(const char *path, size_t limit, struct string_list *names,
		    struct ckptfs_error *err);
	void (*expect_files)(const char *folder, const struct string_list *names,
			     next_range_fn *next);
	/* NULL where nothing can be written. */
	int (*remove)(const struct string_list *paths, struct ckptfs_error *err);

	/* Files. `place` makes the local path that stands for one, if that is not its own. */
	char *(*place)(const char *path);
	int (*find)(struct file *file, struct io *io, struct ckptfs_error *err);
	int (*recheck)(const struct file *file, struct ckptfs_error *err);
	void (*expect)(struct io *io, const struct file_range *ranges, size_t count);

	/* The file that is open in `io`. Without `check`, each read has made sure of its version.
	 */
	int (*open)(struct io *io, struct ckptfs_error *err);
	void (*close)(struct io *io);
	int (*check)(struct io *io, struct ckptfs_error *err);
	/* Reads the spans in io->queue, which the page cache lacks, and may use them up. */
	int (*read)(struct io *io, struct ckptfs_error *err);
	/* Reads any range within the file, for a parser. */
	int (*peek)(struct io *io, void *to, size_t len, uint64_t offset, struct ckptfs_error *err);
};

const struct backend *backend_of(const char *path);

/* The calls of the back ends whose files are behind descriptors. */
/* clang-format off */
#define DESCRIPTOR_CALLS \
	.gap = 64 * KIB, .find = local_find, .recheck = local_recheck, .expect = local_expect, \
	.open = local_open, .close = local_close, .check = local_check, .read = local_read, \
	.peek = local_peek
/* clang-format on */

int local_find(struct file *file, struct io *io, struct ckptfs_error *err);
int local_recheck(const struct file *file, struct ckptfs_error *err);
int local_check(struct io *io, struct ckptfs_error *err);
/* Makes `file` the open one, with a descriptor that is known to be its own. */
void local_adopt(struct io *io, const struct file *file, int fd);
int local_open(struct io *io, struct ckptfs_error *err);
void local_close(struct io *io);
int local_read(struct io *io, struct ckptfs_error *err);
int local_peek(struct io *io, void *to, size_t len, uint64_t offset, struct ckptfs_error *err);
void local_expect(struct io *io, const struct file_range *ranges, size_t count);

static inline void io_count(struct io *io, unsigned paths, uint64_t disk, uint64_t page_cache)
{
	struct tally *tally = io->policy.tally;

	if (tally) {
		tally->paths |= paths;
		tally->disk += disk;
		tally->page_cache += page_cache;
	}
}
