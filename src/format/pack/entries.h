/* The part of a pack's index that lists its tensors, values and assets. */
#pragma once

#include "format/entries.h"
#include "format/pack/frames.h"

/* Adds them to the catalog, joining those that other packs of the save have added. */
int pack_add_entries(struct catalog *catalog, struct pack *pack, struct ckptfs_error *err);

/* As catalog_add_tensor(), but a tensor may be named again with the same dtype and shape. */
int pack_declare_tensor(struct catalog *catalog, const char *where, const char *name, size_t len,
			enum ckptfs_dtype dtype, int ndim, const int64_t *shape,
			struct tensor **out, struct ckptfs_error *err);

/* These append the stored form. A chunk's place is the offset of its item. */
void pack_put_string(struct buf *out, const char *text, size_t len);
void pack_put_tensors(struct buf *out, const struct catalog *catalog);
/* What follows the assets. */
void pack_put_additions(struct buf *out, const struct catalog *catalog);
/* For a delta: where the rest of the chain of its open `base` lies. */
void pack_put_further(struct buf *out, const struct catalog *base);
/* A delta's last addition, which says how many of its tensors' bytes changed. */
#define PACK_CHANGED_SIZE 24
void pack_put_changed(char out[PACK_CHANGED_SIZE], uint64_t changed, uint64_t bytes);
