/*
 * The values of a torch.save file share one pickle and its memo. This pickles one of them anew, as
 * a torch.save file of its own, which torch.load reads as it would that part of the whole.
 */
#pragma once

#include "format/torch/text.h"

/* The caller sets the first three fields and zeroes the rest. */
struct blob_writer {
	const struct pickle *pickle;
	struct allowance allowance;
	struct ckptfs_error *err;

	struct buf out; /* the pickle */
	size_t paid;	/* how much of `out` the allowance has paid for */
	/* By place in the heap: the number, from 1, of the last memo entry made for that object. */
	uint32_t *entries;
	uint32_t entry_count, earlier_entries; /* all that were made; those of earlier blobs */
};

/* `blob` must be empty. -ENOTSUP if part of the value lies outside the heap, as a tensor's data
 * does. */
int blob_write(struct blob_writer *writer, pickle_ref ref, struct buf *blob);
/* These leave a bare pickle in `out`: of a value, and of a container without its items. */
int blob_pickle(struct blob_writer *writer, pickle_ref ref);
int blob_pickle_empty(struct blob_writer *writer, pickle_ref container);
void blob_writer_free(struct blob_writer *writer);

/* Makes a torch.save file, in the empty `zip`, of a pickle without tensors. */
int blob_of_pickle(const char *pickle, size_t len, struct buf *zip, struct ckptfs_error *err);

/* Whether this library made it, and not PyTorch. */
bool blob_is_rewritten(const struct buf *blob);
