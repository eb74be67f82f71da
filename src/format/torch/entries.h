/* Flattens the object in a torch.save file into a catalog's tensors and values. */
#pragma once

#include "format/index.h"
#include "format/torch/file.h"

/* A shard_reader for a file whose names are its own. */
int torch_add_entries(struct catalog *catalog, const struct shard *shard, struct ckptfs_error *err);
/* The same for one rank's file, whose names the others repeat. The catalog's state is the ranks. */
int torch_merge_entries(struct catalog *catalog, const struct shard *shard,
			struct ckptfs_error *err);

/* An object in a file that another format has read. */
struct torch_part {
	const struct catalog_file *entry;
	const struct torch_file *file;
	pickle_ref ref;
	const char *name, *nesting; /* of its place in the catalog; NULL for the top */
	/* Asked of each container and entry in it. May be NULL. */
	bool (*is_wanted)(void *arg, const char *name, size_t len);
	void *arg;
};

int torch_add_part(struct catalog *catalog, const struct torch_part *part,
		   struct ckptfs_error *err);
