/* The files that a model's own loader would open. */
#pragma once

#include "format/folder.h"

/* Leaves `text` without data if the file cannot be had, as its loader would then fail too. */
int loader_read_file(const struct listing *folder, const char *name, struct buf *text,
		     struct ckptfs_error *err);

/*
 * A probe_folder for a folder with a config: its one weights file, or its index and shards. They
 * are safetensors or torch.save files, as the first member's name says.
 */
int loader_probe(const struct listing *folder, struct string_list *members,
		 struct ckptfs_error *err);

/*
 * The path of what a folder points to, or NULL: the main snapshot of a repository in the hub's
 * cache, or the step that DeepSpeed's `latest` names.
 */
int loader_find_current(const struct listing *folder, char **out, struct ckptfs_error *err);
