/* What the readers share. */
#pragma once

#include "format/foreign.h"

/* True of failures that come from a file's content and not from the system. */
static inline bool is_bad_content(int rc)
{
	return rc == -EBADMSG || rc == -ENOTSUP || rc == -EFBIG;
}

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

/*
 * Reports a tensor that cannot be read. If it is merely unsupported, the failure is put off:
 * opening fails with it unless the options leave the tensor out.
 */
int unsupported_add(struct catalog *catalog, const char *where, const char *name, size_t len,
		    const struct ckptfs_error *fault, struct ckptfs_error *err);
/* Call it once the options are applied. */
int unsupported_check(const struct catalog *catalog, struct ckptfs_error *err);

/* Yields `rc`. If that is a failure, makes its message "PATH: KIND 'NAME': cause". */
int blame_entry(struct ckptfs_error *err, int rc, const char *path, const char *kind,
		const char *name);
