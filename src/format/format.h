/* Finding checkpoints and opening them, whatever their format. */
#pragma once

#include "format/survey.h"
#include "format/walk.h"

/*
 * Reads a checkpoint into a sealed catalog, assets included. `options` and `guard` may be NULL.
 * -ENODATA if the path is no checkpoint, -EINPROGRESS if its writer has not finished.
 */
int format_open(const char *path, const struct ckptfs_options *options,
		const struct file_guard *guard, struct catalog **out, struct ckptfs_error *err);
/* The same for several files of one format. The catalog has the first one's path and assets. */
int format_open_files(const char *const *paths, size_t count, const struct ckptfs_options *options,
		      struct catalog **out, struct ckptfs_error *err);

/* Appends the text of a value that torch.save wrote, compressed or not. 1 if it omits a part. */
int format_render_blob(const struct source *blob, struct buf *text, struct ckptfs_error *err);
