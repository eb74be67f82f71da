/*
 * The block pool: every large buffer comes from here. A slot either holds a block of a store, which
 * loads share and the cache may keep, or is borrowed as plain memory for staging, read-ahead or
 * writing. Taking a slot never waits for another to be given back, so the pool cannot deadlock:
 * the limit applies to the blocks that are kept, and each thread holds only a few slots.
 */
#pragma once

#include "engine/slot.h"

/* However full the cache is, one part in this many holds the blocks read last. */
#define POOL_PASSING_SHARE 8

struct pool;

/* What becomes of a block once nobody uses it. */
enum keep {
	KEEP_NOTHING,
	KEEP_CACHED, /* while there is room */
	KEEP_HELD,   /* until evicted by name */
};

struct pool_status {
	uint64_t limit;
	uint64_t cached, held; /* bytes of slots; `cached` includes `held` */
	uint64_t mapped, pinned;
	uint64_t slots_in_use;
};

/* NULL when out of memory. */
struct pool *pool_new(uint64_t limit, unsigned spares);
void pool_free(struct pool *pool);

/*
 * SLOT_SIZE bytes of no particular content, near NUMA node `node` unless -1. NULL if none. A new
 * slot gets memory at once for the first `needed` bytes, and for others when they are touched.
 */
struct slot *pool_borrow(struct pool *pool, int node, uint64_t needed);
/* A slot of at least `size` bytes and hardly more, for pool_replace(). NULL if none. */
struct slot *pool_borrow_sized(struct pool *pool, int node, uint64_t size);
/* Gives back a borrowed slot or a block. */
void pool_release(struct pool *pool, struct slot *slot);

/*
 * Takes the slot of a block, and removes from `pages` those that it holds. If any are left, the
 * caller alone may fill pages that are not in `valid`, and must then call pool_filled().
 */
struct slot *pool_take_block(struct pool *pool, const struct block_id *id, int node,
			     struct pages *pages, struct pages *valid);
/* Ends the filling. `filled` is NULL after a failure. */
void pool_filled(struct pool *pool, struct slot *slot, const struct pages *filled);
/* Raises a taken block's worth. -ENOSPC if it cannot be held within the limit. */
int pool_keep(struct pool *pool, struct slot *slot, enum keep keep);
bool pool_has_block(struct pool *pool, const struct block_id *id);
/* Takes the slot of a block only if it has one, and tells which pages it holds. */
struct slot *pool_find(struct pool *pool, const struct block_id *id, struct pages *valid);
/* Takes the next name, if `id` is not NULL, of a kept block with new pages. False if none. */
bool pool_next_changed(struct pool *pool, struct block_id *id);
/*
 * Makes a sized slot the coded form of a taken block, with those pages, and no longer keeps the
 * forms that this makes needless. Returns as recode_block().
 */
int pool_replace(struct pool *pool, struct slot *block, struct slot *coded,
		 const struct pages *valid, enum keep keep);

/* Pins the slot if it is not yet; false if that is refused. It stays so until pool_unpin_all(). */
bool pool_pin(struct pool *pool, struct slot *slot, struct gpu *gpu);
void pool_unpin_all(struct pool *pool);

/* Drops the blocks of one checkpoint, held or not; of all, if `owner` is 0. */
void pool_evict(struct pool *pool, uint64_t owner);
/* Frees the slots unused since `idle_since` (now_ns), and others up to `bytes`; none held. */
void pool_shrink(struct pool *pool, uint64_t idle_since, uint64_t bytes);
/* `cached` and `held` count one checkpoint's blocks, or all if `owner` is 0. */
struct pool_status pool_status(struct pool *pool, uint64_t owner);
