/* Boxes: rectangular parts of a tensor, counted in values. */
#pragma once

#include "base/error.h"

struct box {
	int ndim;
	int64_t start[CKPTFS_MAX_DIMS], size[CKPTFS_MAX_DIMS];
};

/* `start` may be NULL for the origin. */
void box_set(struct box *box, int ndim, const int64_t *start, const int64_t *size);

/* The product of the sizes, which must be known not to overflow. */
uint64_t box_volume(int ndim, const int64_t *size);

/* Whether the box lies inside a tensor of that shape. */
bool box_fits(int ndim, const int64_t *start, const int64_t *size, const int64_t *shape);

/* Parses BOX as in chunks/FQN/BOX: -EINVAL if malformed, -ERANGE if outside the tensor. */
int box_parse(struct box *box, const char *text, int ndim, const int64_t *shape,
	      struct ckptfs_error *err);

/* Appends the explicit form, "0:1024,0:4096", or ":" for a scalar. */
void box_format(struct buf *out, int ndim, const int64_t *start, const int64_t *size);

/*
 * The largest part of `box` that is itself a box, begins at row-major position `from` in it, and
 * holds at most `limit` values (at least 1). Returns its volume, by which to advance `from`.
 */
uint64_t box_part(const struct box *box, uint64_t from, uint64_t limit, struct box *part);
