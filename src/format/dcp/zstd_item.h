/* An item that is one zstd frame. It decodes only from the front, and does not tell its size. */
#pragma once

#include "catalog/catalog.h"

bool zstd_is_frame(const uint8_t *head, size_t len);

/* Decodes up to `*len` bytes from the front of a frame, and sets `*len` to how many there were. */
int zstd_read_front(const struct source *frame, void *to, size_t *len, struct ckptfs_error *err);

/* A source of a frame's content, for one thread. Reading backwards starts the frame over. */
int zstd_source_open(struct source *content, const struct source *frame, struct ckptfs_error *err);
/* If `*source` is a frame, opens its `content` and points `*source` at that. */
int zstd_source_unwrap(const struct source **source, struct source *content,
		       struct ckptfs_error *err);
/* Takes a zeroed source too. */
void zstd_source_close(struct source *content);

/* The stores of a checkpoint's compressed items, and a few decoders that they share. */
struct zstd_stores;

/* NULL when out of memory. */
struct zstd_stores *zstd_stores_new(void);
void zstd_stores_free(struct zstd_stores *stores);
/* A store of the first `size` bytes of an item's content. Thread-safe; NULL when out of memory. */
const struct store *zstd_store_new(struct zstd_stores *stores, const struct item *item,
				   uint64_t size);
