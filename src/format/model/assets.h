/* The files beside a checkpoint that make it a model: config, tokenizer, templates and code. */
#pragma once

#include "format/folder.h"
#include "format/model/readers.h"

/* The most files and folders that one search may visit. */
#define MAX_ASSETS 10000

/*
 * These add assets to `into`, but none that fewer users may read than the files of `weights`, which
 * may be the same catalog.
 */

/* Those of a folder that the user named. */
int assets_add_from(struct catalog *into, const struct catalog *weights, const char *folder,
		    struct ckptfs_error *err);
/*
 * Those in the checkpoint's folder and in huggingface/ under it; and if a folder has no config,
 * those of its parent. `own` is NULL if the checkpoint is a file.
 */
int assets_add_nearby(struct catalog *into, const struct catalog *weights,
		      const struct listing *own, struct ckptfs_error *err);
