/* How a view is put together: a head of text, then a body of segments with zeros between them. */
#pragma once

#include "engine/transfer.h"

struct segment {
	uint64_t offset, length; /* in the body */
	const char *literal;	 /* the bytes; or NULL, and they are a box of a tensor: */
	const struct tensor *tensor;
	const int64_t *start, *size; /* both NULL for all of it */
};

struct view {
	const struct catalog *catalog;
	struct buf head;
	ARRAY(struct segment) segments; /* ascending, and none empty */
	uint64_t body_size;
	enum ckptfs_dtype widened; /* the dtype of every box, if it is not its tensor's */
	bool no_read_ahead;	   /* its readers do their own */
	int64_t terms[];	   /* of a box that the catalog does not hold */
};

/* An empty view with room for that many terms; NULL when out of memory. */
struct view *view_new(const struct catalog *catalog, size_t terms);
/* These add to the end of the body. The arrays and bytes must outlive the view. */
int view_add_box(struct view *view, const struct tensor *tensor, const int64_t *start,
		 const int64_t *size, struct ckptfs_error *err);
int view_add_bytes(struct view *view, const struct bytes *bytes, struct ckptfs_error *err);
/* Pads the head so that its length is a multiple of `unit`. */
void view_pad_head(struct view *view, char filler, size_t unit);

/* The first that ends after `offset` of the view; NULL if none does. */
const struct segment *view_segment_at(const struct view *view, uint64_t offset);

/* view_read() with a transfer's engine and optional fields. Its boxes are left to `run`. */
int view_transfer(const struct view *view, transfer_fn *run, struct transfer transfer, void *to,
		  uint64_t offset, uint64_t length, struct ckptfs_error *err);

/* What neighbouring ranges of a box share, so that they are best read in turn. */
enum tangle {
	TANGLE_NONE,
	TANGLE_DECODER,
	TANGLE_BLOCKS, /* as in a transposed chunk, each range of which needs all of its blocks */
};

/* That of the box at `offset`. Only located chunks tell. */
enum tangle view_tangle(const struct view *view, uint64_t offset);
