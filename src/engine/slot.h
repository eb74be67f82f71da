/* A slot's memory: mapping it, pinning it, and letting it go. Private to the pool. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "engine/pool.h"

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

/* Has a lock of its own, so that a slow driver call holds up no reader. */
struct pins {
	pthread_mutex_t lock;
	LIST_HEAD(, slot) slots;
	_Atomic uint64_t bytes;
	bool refused; /* since the last pins_clear() */
};

#define MAX_NODES 64

/* The address space that slots are cut from. */
struct slabs {
	pthread_mutex_t lock;
	SLIST_HEAD(, slab) all;
	/* Slots without memory: for no node, then each; by their size in frames, from one. */
	LIST_HEAD(, slot) empty[MAX_NODES + 1][SLOT_FRAMES];
};

/* `size` is a multiple of FRAME_SIZE. Its first `needed` bytes are given memory at once. */
struct slot *slot_new(struct slabs *slabs, int node, uint64_t size, uint64_t needed);
/* Gives the slot's memory back to the system. */
void slot_free(struct slabs *slabs, struct pins *pins, struct slot *slot);
/* No slot may be pinned. */
void slabs_free(struct slabs *slabs);
bool pins_add(struct pins *pins, struct slot *slot, struct gpu *gpu);
void pins_clear(struct pins *pins);
