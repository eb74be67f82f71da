/*
 * A new file or folder that gets its name only when it is complete and synced. Until then it has a
 * hidden name beside the final one. What a killed process leaves under such a name is removed by
 * the next output in that folder. Where a filesystem cannot rename it, as in a mounted bucket, it
 * is moved file by file, and what makes it a checkpoint goes last. A pipe gets the bytes as they
 * come. In a bucket it is an upload, which has no name at all until then.
 */
#pragma once

#include "store/audience.h"
#include "store/file.h"

/* Zero is a closed output: `CLEANUP(output_close) struct output out = { 0 };`. */
struct output {
	char *path; /* the final name, for messages; NULL when closed */
	char *temp; /* where it lies meanwhile, unless that is in a bucket */
	int fd;
	/* It may be a pipe or a bucket: write no padding, and front to back; see
	 * output_takes_turns(). */
	bool sequential;
	/* private */
	struct upload *upload; /* NULL for a file whose folder has it */
	struct upload_file *upload_file;
	int parent_fd;
	bool is_folder, is_pipe, published;
	bool in_place; /* it lies in an unfinished folder, so it needs no hidden name */
};

/* Whether each write must end before the next begins. An upload's need only begin about in order.
 */
static inline bool output_takes_turns(const struct output *out)
{
	return out->sequential && !out->upload_file;
}

/* With `direct`, writes go around the page cache where the filesystem allows it. */
int output_open_as(struct output *out, const char *path, bool direct, mode_t mode,
		   struct ckptfs_error *err);

static inline int output_open(struct output *out, const char *path, bool direct,
			      struct ckptfs_error *err)
{
	return output_open_as(out, path, direct, 0666, err);
}

/* Before any write: allocates `size` bytes where the filesystem can, so writes run in parallel. */
int output_reserve(const struct output *out, uint64_t size, struct ckptfs_error *err);
/*
 * Thread-safe. A direct output wants `data`, `len` and `offset` aligned to IO_ALIGN, so pad the
 * last block; the first write that is refused turns it into a buffered one.
 */
int output_write(const struct output *out, const void *data, size_t len, uint64_t offset,
		 struct ckptfs_error *err);
/*
 * Cuts a file to `size` bytes, syncs and flushes it, and renames it over whatever file had the
 * name. If only the last step, syncing the parent folder, fails, the name already holds the new,
 * whole output.
 */
int output_publish(struct output *out, uint64_t size, struct ckptfs_error *err);
/* Removes the output unless it was published. */
void output_close(struct output *out);

/*
 * In a bucket, which has no locks: makes output_publish() fail with -EEXIST unless the file that it
 * replaces is still `old` or, if that is NULL, there is still none.
 */
void output_require(const struct output *out, const struct file *old);

/*
 * A folder; `path` must be absent or an empty folder. Publish its files one after another, then the
 * folder itself, with size 0.
 */
int output_open_folder(struct output *out, const char *path, struct ckptfs_error *err);
/* A file of such a folder, open to nobody but `readers`. `name` may lie in a subfolder. */
int output_open_in(struct output *out, const struct output *folder, const char *name, bool direct,
		   struct audience readers, struct ckptfs_error *err);
int output_add_subfolder(const struct output *folder, const char *name, struct ckptfs_error *err);
