/*
 * What the reader of a format supplies: a row for the table in table.c. No reader ever runs code
 * from a file.
 */
#pragma once

#include "format/folder.h"

struct audit;
struct shard;

/* Opens another checkpoint, as format_open() does. */
typedef int checkpoint_opener(const char *path, const struct ckptfs_options *options,
			      const struct file_guard *guard, struct catalog **out,
			      struct ckptfs_error *err);

/* It needs a `name`, a `probe_folder` and a `scan`. The rest may be zero. */
struct format {
	const char *name;

	/* ---- Telling it from others ---- */

	/* Whether a file with these leading bytes is one. */
	bool (*probe_file)(const uint8_t *head, size_t head_len, uint64_t file_size);
	/* 1 if the folder holds one, having added its files to `members`; 0 if not; or an error. */
	int (*probe_folder)(const struct listing *folder, struct string_list *members,
			    struct ckptfs_error *err);
	bool needs_no_names; /* so its `probe_folder` may be asked before the folder is listed */
	/*
	 * A file that no probe takes is this reader's to refuse if it has one of these suffixes,
	 * and either begins with `near_magic` or stands in for weights (foreign.h).
	 */
	const char *suffixes[4], *near_magic;
	bool owns_suffixes; /* nothing else has them, so they suffice */

	/* ---- The files of a folder ---- */

	const char *shard_suffix; /* of those that a Hugging Face index or config may name */
	const char *description;  /* the name of the one that describes the others, or its end */
	const char *data_suffix; /* of those others, which are no checkpoints, whatever they hold */

	/* ---- Reading ---- */

	/* Fills the catalog from catalog->path. `members` is NULL for a single file. */
	int (*scan)(struct catalog *catalog, const struct string_list *members,
		    struct ckptfs_error *err);
	/* Adds what one of several files holds, so that they can be listed by hand. */
	int (*read_shard)(struct catalog *catalog, const struct shard *shard,
			  struct ckptfs_error *err);
	next_range_fn *after_head; /* what shards_scan() asks a server for ahead */
	/* After `scan`: opens the checkpoints that it stands on or, if `defers`, keeps the means.
	 */
	int (*open_bases)(struct catalog *catalog, checkpoint_opener *open, bool defers,
			  struct ckptfs_error *err);
	/* Refuses what select and exclude could have left out but did not. */
	int (*check_selected)(const struct catalog *catalog, struct ckptfs_error *err);
	/* Checks what reading every tensor does not. */
	int (*verify)(struct audit *audit, struct ckptfs_error *err);
	bool holds_assets; /* so none are looked for beside it */
	bool has_crcs;	   /* those of zips, which reading does not check */
};

/* The row that read an open catalog. */
static inline const struct format *format_of(const struct catalog *catalog)
{
	return catalog->reader;
}
