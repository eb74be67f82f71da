/* A buffer of the pool. Only the pool uses its fields; others have the functions below. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "gpu/gpu.h"
#include "store/pages.h"

/* Names a block. `owner` is its checkpoint's generation. */
struct block_id {
	uint64_t store, block, owner;
};

/* Names the block's coded form; see engine/recode.h. */
static inline struct block_id block_id_coded(struct block_id id)
{
	id.block |= 1ULL << 63;
	return id;
}

/* Where a slot waits while nobody uses it. The cache evicts from them in this order. */
enum shelf {
	SHELF_SPARE,   /* holds nothing */
	SHELF_PASSING, /* the part of a full cache that keeps turning over */
	SHELF_STABLE,
	SHELF_HELD,
	SHELF_COUNT,
};

struct slot {
	uint8_t *data;
	uint64_t size; /* SLOT_SIZE, unless it is for a coded block */
	int node;
	_Atomic uint8_t dtypes[SLOT_FRAMES];
	/* Under the pool's lock. */
	struct block_id id;
	bool named, filling;
	bool changed; /* it is on the list of those that may be worth coding */
	struct pages valid;
	unsigned users;
	_Atomic enum shelf shelf;
	uint64_t used_at;
	TAILQ_ENTRY(slot) on_shelf;
	LIST_ENTRY(slot) on_all, on_changed;
	/* Written under the pins' lock. */
	_Atomic(struct gpu *) pinned_by;
	LIST_ENTRY(slot) on_pins;
};

static inline uint8_t *slot_data(const struct slot *slot)
{
	return slot->data;
}

static inline int slot_node(const struct slot *slot)
{
	return slot->node;
}

/* For each of a block's frames, the dtype that it mostly holds, or 0. Its users keep this. */
static inline _Atomic uint8_t *slot_dtypes(struct slot *slot)
{
	return slot->dtypes;
}

static inline bool slot_is_kept(const struct slot *slot)
{
	return slot->shelf != SHELF_SPARE;
}

static inline bool slot_is_pinned(const struct slot *slot)
{
	return slot->pinned_by;
}
