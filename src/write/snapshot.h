/*
 * A started writer's copy of its sources. Threads of its own capture batches ahead of those that
 * write them. A batch for which the staging has no room when its turn comes is read from its
 * sources, so the writer never waits for memory, and the bound cannot deadlock.
 */
#pragma once

#include "codec/rank.h"
#include "write/pieces.h"
#include "write/staging.h"

struct snapshot;

/* The pieces are prepared, and lie before `end`. Waits while another is being taken. */
int snapshot_start(const struct pieces *pieces, uint64_t end, struct ckptfs_staging *staging,
		   struct snapshot **out, struct ckptfs_error *err);
struct ckptfs_staging *snapshot_staging(const struct snapshot *snapshot);

/*
 * A batch's frames, or NULL if the caller is to read the sources. Either way, it calls
 * snapshot_done() when it has the bytes.
 */
const struct frame *snapshot_take(struct snapshot *snapshot, size_t batch);
void snapshot_done(struct snapshot *snapshot, size_t batch);

/* Whether, within a short while, the sources are no longer needed: `all`, or those not steady. */
bool snapshot_frees_soon(struct snapshot *snapshot, bool all);

/* For when nothing is being written any more: stops the copying, and gives the memory back. */
void snapshot_end(struct snapshot *snapshot);
void snapshot_free(struct snapshot *snapshot);
