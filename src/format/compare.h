/* Whether two descriptions, or two copies, of a tensor agree. */
#pragma once

#include "catalog/build.h"

static inline bool tensor_is_like(const struct tensor *tensor, enum ckptfs_dtype dtype, int ndim,
				  const int64_t *shape)
{
	return tensor->stored == dtype && tensor->ndim == ndim &&
	       !memcmp(tensor->shape, shape, (size_t)ndim * sizeof(*shape));
}

/* Keeps the last two files open, since a rank's items are mostly in one. Zero is closed. */
struct comparer {
	struct io a, b;
};

void comparer_close(struct comparer *comparer);
/* 1 if `len` bytes are the same at two places, 0 if not. */
int sources_match(const struct source *a, uint64_t a_offset, const struct source *b,
		  uint64_t b_offset, uint64_t len, struct ckptfs_error *err);
/* The same at the start of two items. */
int items_match(struct comparer *comparer, const struct item *a, const struct item *b, uint64_t len,
		struct ckptfs_error *err);
