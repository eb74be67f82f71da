#include "engine/slot.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#define HUGE_PAGE (2 * MIB)

static uint8_t *map(uint64_t size)
{
	void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	return data == MAP_FAILED ? NULL : data;
}

/*
 * Keeps the highest aligned part. Mappings are handed out downwards, so slots end up side by side
 * and the kernel merges them: a large cache stays far below vm.max_map_count.
 */
static uint8_t *map_aligned(void)
{
	uint8_t *raw = map(SLOT_SIZE + HUGE_PAGE);
	uint64_t above = (uintptr_t)raw % HUGE_PAGE, below = HUGE_PAGE - above;

	if (!raw)
		return NULL;
	munmap(raw, below);
	if (above)
		munmap(raw + below + SLOT_SIZE, above);
	return raw + below;
}

/* The advice is only that: a slot works without it. */
static void advise(const struct slot *slot)
{
	madvise(slot->data, SLOT_SIZE, MADV_HUGEPAGE);
	/* A fork would otherwise make the pages copy-on-write under a read or a DMA. */
	madvise(slot->data, SLOT_SIZE, MADV_DONTFORK);
	if (slot->node >= 0 && slot->node < 64)
		syscall(SYS_mbind, slot->data, SLOT_SIZE, MPOL_PREFERRED,
			&(unsigned long){ 1UL << slot->node }, 65, 0);
}

struct slot *slot_new(int node)
{
	AUTO_FREE struct slot *slot = calloc(1, sizeof(*slot));

	if (!slot)
		return NULL;
	slot->data = map_aligned();
	if (!slot->data)
		return NULL;
	slot->node = node;
	advise(slot);
	return TAKE(slot);
}

static void unpin(struct pins *pins, struct slot *slot)
{
	if (!slot->pinned_by)
		return;
	gpu_unpin(slot->pinned_by, slot->data);
	LIST_REMOVE(slot, on_pins);
	pins->count--;
	slot->pinned_by = NULL;
}

void slot_free(struct pins *pins, struct slot *slot)
{
	if (slot->pinned_by) {
		LOCKED(&pins->lock);
		unpin(pins, slot);
	}
	munmap(slot->data, SLOT_SIZE);
	free(slot);
}

bool pins_add(struct pins *pins, struct slot *slot, struct gpu *gpu)
{
	if (slot->pinned_by)
		return true;
	/* Most of the cost is faulting the pages in, which threads can do side by side. */
	madvise(slot->data, SLOT_SIZE, MADV_POPULATE_WRITE);
	LOCKED(&pins->lock);
	if (slot->pinned_by || pins->refused)
		return slot->pinned_by;
	pins->refused = !gpu_pin(gpu, slot->data, SLOT_SIZE);
	if (pins->refused)
		return false;
	LIST_INSERT_HEAD(&pins->slots, slot, on_pins);
	pins->count++;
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

uint8_t *slot_data(const struct slot *slot)
{
	return slot->data;
}

bool slot_is_kept(const struct slot *slot)
{
	return slot->shelf != SHELF_SPARE;
}

bool slot_is_pinned(const struct slot *slot)
{
	return slot->pinned_by;
}
