/*
 * The little that is kept of a checkpoint once its catalog is closed. Writers overwrite shards in
 * place under the old metadata, and the mixture parses cleanly; a memory of the files tells it
 * apart.
 */
#pragma once

#include "catalog/catalog.h"

/* Hashes of a file's path and of its identity. */
struct part {
	uint64_t name, id;
};

struct history {
	bool known;
	uint64_t generation;
	uint64_t folder;	 /* tells it from a new one of the same name */
	uint64_t data, metadata; /* hashes */
	struct file witness;	 /* the newest metadata file */
	/* Where each rank or shard describes itself: those files, by name. */
	struct part *parts;
	size_t part_count;
};

/* -EINPROGRESS if some files have changed since the record, and the rest have not followed. */
int history_check(const struct history *history, const struct catalog *catalog,
		  struct ckptfs_error *err);
int history_record(struct history *history, const struct catalog *catalog,
		   struct ckptfs_error *err);
/* Whether the generation on record has been replaced or deleted. */
bool history_has_ended(const struct history *history);
void history_free(struct history *history);
