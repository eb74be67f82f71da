/*
 * A delta is a pack that stands on a base, which is a catalog of its own and may be a delta too.
 * Where a pack's chunks lie as those of its base do, its frames are *stacked* on the base's frames
 * of the same numbers. Any other frame of changes needs the base's tensors to be read.
 */
#pragma once

#include "format/pack/packs.h"

#define MAX_DELTAS 64
/* Each delta that is not stacked on the delta under it can multiply the cost of reading. */
#define MAX_UNSTACKED 8

/* NULL unless it is a delta whose base has been opened. */
const struct catalog *delta_base(const struct catalog *catalog);

/* The size of a checkpoint's files, without those of its bases and assets. */
uint64_t delta_own_bytes(const struct catalog *catalog);
/* Of a delta: the share of its tensors' values that differ from the base's, from 0 to 1. */
double delta_share_changed(const struct catalog *catalog);

/* For the reader: takes note of the base that a pack names. */
int delta_note_base(struct pack *pack, const struct source *source, struct ckptfs_error *err);

/* Opens a delta's own base unless it is open. Thread-safe. */
int delta_open_base(struct packs *packs, struct ckptfs_error *err);
/* The format's `open_bases`. It adds the files of the whole chain to the catalog's own. */
int delta_open_chain(struct catalog *catalog, checkpoint_opener *open, bool defers,
		     struct ckptfs_error *err);

/*
 * The part of `base` that a pack with these sorted extents is stacked on, and in `*frames` the
 * number of its first frames that are. The base must be the one that the pack was written on.
 */
const struct pack *delta_stack(const struct catalog *base, uint32_t part,
			       const struct extents *extents, uint64_t *frames);

/* From the headers alone: the real path of a checkpoint's base, or NULL. The caller frees it. */
int delta_peek_base(const char *path, char **out, struct ckptfs_error *err);
