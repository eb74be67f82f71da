/* Hugging Face's index of shards, such as model.safetensors.index.json, for either format. */
#pragma once

#include "format/reader.h"

/* Notes that a shard has a tensor whose name is taken already. */
struct repeats {
	const struct catalog *catalog;
	bool found;
};

/* One shard that is being read. */
struct shard {
	struct catalog_file *file;
	struct io *io;		   /* that has it open */
	struct shard_index *index; /* NULL if there is none */
	const char *listed_as;
	struct repeats *repeats; /* NULL if a repeated name is a fault */
};

typedef int (*shard_reader)(struct catalog *catalog, const struct shard *shard,
			    struct ckptfs_error *err);

/* Whether the name is that of an index of files that end in `suffix`. */
bool is_index_name(const char *name, const char *suffix);

/* A probe_folder for an index of files that end in `suffix`. The index is the first member. */
int index_probe(const struct listing *folder, const char *suffix, struct string_list *members,
		struct ckptfs_error *err);
/* The same for one index. Without a `suffix`, it never gives way to an unsharded file. */
int index_probe_named(const struct listing *folder, const char *name, const char *suffix,
		      struct string_list *members, struct ckptfs_error *err);

/* Reads the catalog's one file, or the shards of its index, or else each of its members. */
int shards_scan(struct catalog *catalog, const struct string_list *members, shard_reader read,
		struct ckptfs_error *err);

/* Whether this shard's entry of that name counts: false if another file supplies it. */
bool shard_claim(const struct shard *shard, const char *name, size_t len);
