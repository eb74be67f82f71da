/* Stores are read in blocks, each into a slot, and a set of pages says which parts of it. */
#pragma once

#include "codec/frame.h"
#include "store/span.h"

#define SLOT_SIZE (4 * MIB)
/* A cell belongs to the block in which it starts, so a slot also holds the next block's head. */
#define BLOCK_SIZE_BYTES (SLOT_SIZE - 64 * KIB)
#define SLOT_PAGES (SLOT_SIZE / IO_ALIGN)
#define SLOT_FRAMES (SLOT_SIZE / FRAME_SIZE)

struct pages {
	uint64_t bits[SLOT_PAGES / 64];
};

/* Adds the pages that the bytes from `begin` to `end` of the slot touch. */
void pages_add(struct pages *pages, uint64_t begin, uint64_t end);
void pages_unite(struct pages *pages, const struct pages *other);
void pages_subtract(struct pages *pages, const struct pages *other);
uint64_t pages_bytes(const struct pages *pages);
/* A bit for each page of one of the slot's frames. */
static inline unsigned pages_in_frame(const struct pages *pages, size_t frame)
{
	return (uint16_t)(pages->bits[frame / 4] >> frame % 4 * 16);
}

/* Where the last page ends. */
uint64_t pages_end(const struct pages *pages);
/* Finds the first run of pages at or after byte `*end`, and sets both bounds; false if none. */
bool pages_next_run(const struct pages *pages, uint64_t *begin, uint64_t *end);
/* Rounds each run out to `grain` bytes, and joins runs that are at most `gap` bytes apart. */
void pages_widen(struct pages *pages, uint64_t grain, uint64_t gap);
