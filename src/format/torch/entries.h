/* Flattens the object in a torch.save file into a catalog's tensors and values. */
#pragma once

#include "format/index.h"

/* A shard_reader for a file whose names are its own. */
int torch_add_entries(struct catalog *catalog, const struct shard *shard, struct ckptfs_error *err);
/* The same for one rank's file, whose names the others repeat. The catalog's state is the ranks. */
int torch_merge_entries(struct catalog *catalog, const struct shard *shard,
			struct ckptfs_error *err);
