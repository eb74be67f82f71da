/*
 * The ways of a block that stays coded until it reaches its sink: from a store that gives frames,
 * or from the cache. Each returns 1 if it carried the block, and 0 if another way must.
 */
#pragma once

#include "engine/block.h"

int coded_try_cache(struct block *block);
int coded_try_store(struct block *block);

/* For a store that gives frames: 1 if reading the block needs no storage. */
int coded_is_in_page_cache(struct block *block);
