/* The files that a model's own loader would open. */
#pragma once

#include "format/format.h"

/*
 * A probe_folder for a folder with a config: its one weights file, or its index and shards. They
 * are safetensors or torch.save files, as the first member's name says.
 */
int loader_probe(const struct listing *folder, struct string_list *members,
		 struct ckptfs_error *err);

/* If the folder is a repository of the hub's cache, the path of its main snapshot; else NULL. */
int loader_find_snapshot(const struct listing *folder, char **out, struct ckptfs_error *err);
