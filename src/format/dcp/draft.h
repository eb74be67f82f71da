/* Writes DCP's metadata, and the zips that its items are, for PyTorch's own reader. */
#pragma once

#include "catalog/catalog.h"

/* The pickled pairs of the metadata's three dicts. Zero is a new one. */
struct dcp_draft {
	struct buf entries, paths, items;
};

/* Where an item lies. */
struct dcp_place {
	const char *file;
	uint64_t offset, length;
};

/* -ENOTSUP if PyTorch cannot hold it. */
int dcp_draft_check(const char *where, const struct tensor *tensor, struct ckptfs_error *err);
/* What lies before and after a box's bytes in its item. */
void dcp_draft_wrapping(const struct tensor *tensor, const struct box *box, struct buf *head,
			struct buf *tail);

/* A tensor's chunks come between these two. */
void dcp_draft_begin_tensor(struct dcp_draft *draft, const struct tensor *tensor);
void dcp_draft_chunk(struct dcp_draft *draft, const struct tensor *tensor, const struct box *box,
		     struct dcp_place place);
void dcp_draft_end_tensor(struct dcp_draft *draft);
void dcp_draft_value(struct dcp_draft *draft, const struct value *value, struct dcp_place place);

/* Appends the file `.metadata`. */
void dcp_draft_finish(const struct dcp_draft *draft, struct buf *out);
void dcp_draft_free(struct dcp_draft *draft);
