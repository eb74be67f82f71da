/* Where a pack's chunks lie in its data, and which tensor of a base each of them stands on. */
#pragma once

#include "catalog/catalog.h"

struct extent {
	uint64_t offset, length;
	const struct tensor *tensor;
	const int64_t *start, *size;
	/* Set by extents_match(). */
	const struct tensor *base; /* NULL if it has none of that name, dtype and shape */
	bool is_disputed;	   /* these bytes have several names, which the base tells apart */
};

struct extents {
	struct extent *items;
	size_t count, capacity;
};

int extents_add(struct extents *extents, const struct tensor *tensor, const struct chunk *chunk,
		struct ckptfs_error *err);
void extents_sort(struct extents *extents);

/* Of sorted lists: the offset up to which both packs hold the same chunks in the same places. */
uint64_t extents_agreement(const struct extents *a, const struct extents *b);

/* Finds each extent's tensor in the base, and leaves one extent for any byte. Needs them sorted. */
void extents_match(struct extents *extents, const struct catalog *base);

/* Zeroes the bytes of a span that lie in no matched extent with a base. */
void extents_clear_gaps(const struct extents *extents, const struct span *span);

/* Of matched ones: the index of the first that ends after `offset`. */
size_t extents_after(const struct extents *extents, uint64_t offset);

/* Visits those that meet a range. */
#define FOR_EACH_EXTENT(extent, extents, begin, end)     \
	for (size_t at_ = extents_after(extents, begin); \
	     at_ < (extents)->count && (extent = &(extents)->items[at_])->offset < (end); at_++)
