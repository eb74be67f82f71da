/* A copy moves a box of cells between two strided layouts. It is never spelled out cell by cell. */
#pragma once

#include "base/convert.h"
#include "store/pages.h"

struct copy_dim {
	uint64_t count;
	uint64_t from, to; /* strides in bytes */
};

struct copy {
	uint64_t from, to; /* the first cell: an address or, in a plan, `from` is in a store */
	struct conversion how;
	uint8_t from_size, to_size; /* of a cell */
	/* With a non-zero `length`: one cell, of whose converted bytes only these are wanted. */
	uint8_t skip, length;
	int ndim;
	struct copy_dim dims[CKPTFS_MAX_DIMS];
};

typedef int (*copy_fn)(void *arg, const struct copy *copy);

/* The leading bytes of the struct that are in use. */
static inline size_t copy_struct_size(int ndim)
{
	return offsetof(struct copy, dims) + (size_t)ndim * sizeof(struct copy_dim);
}

static inline void copy_assign(struct copy *to, const struct copy *from)
{
	memcpy(to, from, copy_struct_size(from->ndim));
}

enum copy_order { BY_SOURCE, BY_DESTINATION };

/* Drops dimensions of one cell, puts that side's largest stride first, and merges what it can. */
void copy_simplify(struct copy *copy, enum copy_order order);

/* The bytes that it writes. */
uint64_t copy_bytes(const struct copy *copy);
/* From the first source cell to the start of the last. */
uint64_t copy_source_span(const struct copy *copy);
/* Whether the cells of the last dimension touch on both sides. */
bool copy_has_rows(const struct copy *copy);
/* Whether its source cells lie on multiples of their size, a power of two, so none spans frames. */
bool copy_has_aligned_source(const struct copy *copy);
/* The bytes that a copy of two dimensions writes for each step along the first; else 0. */
static inline uint64_t copy_row_width(const struct copy *copy)
{
	return copy->ndim == 2 ? copy->dims[1].count * copy->to_size : 0;
}

/* Removes the last dimension if it forms rows, and returns the cells in a row, else 1. */
uint64_t copy_take_row(struct copy *copy);
/* Removes a dimension and returns it; one of a single cell if `d` is negative. */
struct copy_dim copy_take_dim(struct copy *copy, int d);

/* Steps through a copy's cells. Start it as { copy->from, copy->to }. */
struct copy_walk {
	uint64_t from, to;
	uint64_t index[CKPTFS_MAX_DIMS];
};

/* Moves to the next cell; false after the last. */
static inline bool copy_step(const struct copy *copy, struct copy_walk *walk)
{
	for (int d = copy->ndim - 1; d >= 0; d--) {
		const struct copy_dim *dim = &copy->dims[d];

		if (++walk->index[d] < dim->count) {
			walk->from += dim->from;
			walk->to += dim->to;
			return true;
		}
		walk->index[d] = 0;
		walk->from -= dim->from * (dim->count - 1);
		walk->to -= dim->to * (dim->count - 1);
	}
	return false;
}

/* Visits, as few copies, the cells whose source starts in [begin, end). Needs BY_SOURCE order. */
int copy_clip(const struct copy *copy, uint64_t begin, uint64_t end, copy_fn visit, void *arg);
/* Visits the copy in parts that write at most `limit` bytes, which must hold a cell. */
int copy_split(const struct copy *copy, uint64_t limit, copy_fn visit, void *arg);
/* Adds the pages that it reads, taking `from` as an offset in a slot. Needs BY_SOURCE order. */
void copy_mark_pages(const struct copy *copy, struct pages *pages);
