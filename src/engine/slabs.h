/* A slot's memory: mapping it, pinning it, and letting it go. Private to the pool. */
#pragma once

#include "engine/slot.h"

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
