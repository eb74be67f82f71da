/* Which format a file or folder has, and which files make it up. */
#pragma once

#include "format/table.h"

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

/*
 * Tells whether a file or folder is a checkpoint. A file that only stands in for one, such as a
 * git-lfs pointer or an empty model.safetensors, counts as one that fails to open.
 */
int format_survey(const char *path, struct survey *survey, struct ckptfs_error *err);
void survey_free(struct survey *survey);

/* The same where the path is absolute, and known to be a file's or a folder's. */
int survey_file(const char *path, struct survey *survey, struct ckptfs_error *err);
int survey_folder(const char *path, struct survey *survey, struct ckptfs_error *err);
/* The same for either. A description stands for its folder, to which `path` and `mode` change. */
int survey_named(char *path, mode_t *mode, struct survey *survey, struct ckptfs_error *err);

/* -ENODATA, with what it is instead, for a path in which a survey has found no format. */
int survey_refuse(const char *path, mode_t mode, const struct survey *survey,
		  struct ckptfs_error *err);
