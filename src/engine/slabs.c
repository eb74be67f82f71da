#include "engine/slabs.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "base/memory.h"

#define SLAB_SLOTS 64

/*
 * Slots are cut from large mappings. With a mapping each, threads that start together would queue
 * on the address space's lock behind one another's page faults. A slab's slots have one size, and
 * adjoin, so that those of any size fill huge pages.
 */
struct slab {
	void *map;
	uint64_t size;
	struct slot slots[SLAB_SLOTS];
	SLIST_ENTRY(slab) link;
};

/* The advice is only that: a slot works without it. */
static void advise(void *map, uint64_t size, int node)
{
	madvise(map, size, MADV_HUGEPAGE);
	/* A fork would otherwise make the pages copy-on-write under a read or a DMA. */
	madvise(map, size, MADV_DONTFORK);
	if (node >= 0)
		syscall(SYS_mbind, map, size, MPOL_PREFERRED, &(unsigned long){ 1UL << node },
			MAX_NODES + 1, 0);
}

#define EMPTY(slabs, node, size) (&(slabs)->empty[(node) + 1][(size) / FRAME_SIZE - 1])

static bool add_slab(struct slabs *slabs, int node, uint64_t size)
{
	AUTO_FREE struct slab *slab = calloc(1, sizeof(*slab));

	if (!slab)
		return false;
	slab->size = SLAB_SLOTS * size + HUGE_PAGE;
	slab->map = mmap(NULL, slab->size, PROT_READ | PROT_WRITE,
			 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (slab->map == MAP_FAILED)
		return false;
	advise(slab->map, slab->size, node);
	for (size_t i = 0; i < SLAB_SLOTS; i++) {
		struct slot *slot = &slab->slots[i];

		slot->data = as_pointer(round_up((uintptr_t)slab->map, HUGE_PAGE) + i * size);
		slot->size = size;
		slot->node = node;
		LIST_INSERT_HEAD(EMPTY(slabs, node, size), slot, on_all);
	}
	SLIST_INSERT_HEAD(&slabs->all, slab, link);
	return TAKE(slab);
}

static struct slot *take_empty(struct slabs *slabs, int node, uint64_t size)
{
	struct slot *slot;

	LOCKED(&slabs->lock);
	if (LIST_EMPTY(EMPTY(slabs, node, size)) && !add_slab(slabs, node, size))
		return NULL;
	slot = LIST_FIRST(EMPTY(slabs, node, size));
	LIST_REMOVE(slot, on_all);
	return slot;
}

struct slot *slot_new(struct slabs *slabs, int node, uint64_t size, uint64_t needed)
{
	struct slot *slot = take_empty(slabs, node, size);

	/* Faults taken here run side by side. Those that a system call takes hold a shared lock. */
	for (uint64_t at = 0; slot && at < needed; at += IO_ALIGN)
		((volatile uint8_t *)slot->data)[at] = 0;
	return slot;
}

static void unpin(struct pins *pins, struct slot *slot)
{
	if (!slot->pinned_by)
		return;
	gpu_unpin(slot->pinned_by, slot->data);
	LIST_REMOVE(slot, on_pins);
	pins->bytes -= slot->size;
	slot->pinned_by = NULL;
}

void slot_free(struct slabs *slabs, struct pins *pins, struct slot *slot)
{
	if (slot->pinned_by) {
		LOCKED(&pins->lock);
		unpin(pins, slot);
	}
	madvise(slot->data, slot->size, MADV_DONTNEED);
	LOCKED(&slabs->lock);
	LIST_INSERT_HEAD(EMPTY(slabs, slot->node, slot->size), slot, on_all);
}

void slabs_free(struct slabs *slabs)
{
	for (struct slab *slab; (slab = SLIST_FIRST(&slabs->all)); free(slab)) {
		SLIST_REMOVE_HEAD(&slabs->all, link);
		munmap(slab->map, slab->size);
	}
}

bool pins_add(struct pins *pins, struct slot *slot, struct gpu *gpu)
{
	if (slot->pinned_by)
		return true;
	LOCKED(&pins->lock);
	if (slot->pinned_by || pins->refused)
		return slot->pinned_by;
	pins->refused = !gpu_pin(gpu, slot->data, slot->size);
	if (pins->refused)
		return false;
	LIST_INSERT_HEAD(&pins->slots, slot, on_pins);
	pins->bytes += slot->size;
	slot->pinned_by = gpu;
	return true;
}

void pins_clear(struct pins *pins)
{
	LOCKED(&pins->lock);
	while (!LIST_EMPTY(&pins->slots))
		unpin(pins, LIST_FIRST(&pins->slots));
	pins->refused = false;
}
