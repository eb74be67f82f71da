/*
 * Codes the blocks that the cache holds, whatever their format. A coded block takes less memory,
 * and crosses the link to a GPU as it is. It never changes: one with more pages replaces it.
 */
#pragma once

#include "codec/rank.h"
#include "engine/pool.h"

/*
 * Replaces a block with its coded form, which is kept as the block was, and at least as `keep`.
 * 1 if it did, 0 if that is not worthwhile or memory is short, and -ENOSPC if it cannot be held.
 */
int recode_block(struct pool *pool, const struct block_id *id, enum keep keep);

/* The SLOT_FRAMES frames of a coded block. Those without a valid page have no `data`. */
static inline const struct frame *recoded_frames(const struct slot *slot)
{
	return (const struct frame *)slot_data(slot);
}
