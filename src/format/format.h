/* The table of formats, and opening a path through it. No reader ever runs code from a file. */
#pragma once

#include "catalog/build.h"

/* What a folder holds, sorted by name. */
struct listing {
	const char *path;
	struct string_list names;
	size_t limit;	 /* if set, listing_read() stops after this many names */
	bool is_partial; /* it did stop */
};

/* What a cheap look at a path finds, without parsing tensors' metadata where that can be helped. */
struct survey {
	const struct format *format; /* NULL if the path is no checkpoint */
	/* In a folder: the names of the files that make up its checkpoint. */
	struct string_list members;
	struct listing folder; /* without a path, if none was needed */
	/* If it is no checkpoint: what it is instead, or the row whose reader can tell. */
	const char *foreign;
	const struct format *likely;
};

struct audit;
struct shard;

struct format {
	const char *name;
	/* Whether a file with these leading bytes is one. NULL if no single file is. */
	bool (*probe_file)(const uint8_t *head, size_t head_len, uint64_t file_size);
	/* 1 if the folder holds one, having added its files to `members`; 0 if not; or an error. */
	int (*probe_folder)(const struct listing *folder, struct string_list *members,
			    struct ckptfs_error *err);
	/* Fills the catalog from catalog->path. `members` is NULL for a single file. */
	int (*scan)(struct catalog *catalog, const struct string_list *members,
		    struct ckptfs_error *err);
	/* Adds what one of several files holds. NULL if its files cannot be listed by hand. */
	int (*read_shard)(struct catalog *catalog, const struct shard *shard,
			  struct ckptfs_error *err);
	/* Refuses what select and exclude could have left out but did not. May be NULL. */
	int (*check_selected)(const struct catalog *catalog, struct ckptfs_error *err);
	/* Checks what reading every tensor does not. NULL if the format has no checksums. */
	int (*verify)(struct audit *audit, struct ckptfs_error *err);
	bool holds_assets; /* so none are looked for beside it */
	bool has_crcs;	   /* those of zips, which reading does not check */
};

extern const struct format format_mount, format_dcp, format_pack, format_safetensors, format_torch,
	format_deepspeed;

/*
 * Tells whether a file or folder is a checkpoint. A file that only stands in for one, such as a
 * git-lfs pointer or an empty model.safetensors, counts as one that fails to open.
 */
int format_survey(const char *path, struct survey *survey, struct ckptfs_error *err);
void survey_free(struct survey *survey);

/*
 * Reads a checkpoint into a sealed catalog, assets included. `options` and `guard` may be NULL.
 * -ENODATA if the path is no checkpoint, -EINPROGRESS if its writer has not finished.
 */
int format_open(const char *path, const struct ckptfs_options *options,
		const struct file_guard *guard, struct catalog **out, struct ckptfs_error *err);
/* The same for several files of one format. The catalog has the first one's path and assets. */
int format_open_files(const char *const *paths, size_t count, const struct ckptfs_options *options,
		      struct catalog **out, struct ckptfs_error *err);

/* Whether a name is that of an index or of DCP's metadata. Only format_open() takes those. */
bool format_is_description(const char *name);

/* Whether a name is that of a file or folder that ckptfs is still writing. No listing has these. */
static inline bool format_is_temporary(const char *name)
{
	return !strncmp(name, ".ckptfs-tmp-", strlen(".ckptfs-tmp-"));
}

/* The row that read an open catalog. */
const struct format *format_of(const struct catalog *catalog);

/* Calls `visit` for each checkpoint at or under `path`, in step order: step9 before step10. */
int format_walk(const char *path, int (*visit)(void *arg, const char *path, struct ckptfs_error *),
		void *arg, struct ckptfs_error *err);

/* Appends the text of a value that torch.save wrote, compressed or not. 1 if it omits a part. */
int format_render_blob(const struct source *blob, struct buf *text, struct ckptfs_error *err);
