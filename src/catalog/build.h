/*
 * How a format reader fills a catalog. These functions check what they are given, which may come
 * straight from a damaged file, and copy it. `where` is the file to blame in a message.
 */
#pragma once

#include "base/options.h"
#include "catalog/catalog.h"
#include "store/io.h"
#include "store/path.h"

#define MAX_NAME_LEN (64 * KIB)
#define MAX_TENSOR_BYTES ((uint64_t)1 << 50)

/* `guard` may be NULL. */
int catalog_new(const char *path, const struct file_guard *guard, struct catalog **out,
		struct ckptfs_error *err);

/*
 * Records a regular file's identity, once however often it is named; `path` is absolute. A caller
 * that will read it saves opening it again by giving its `io`, which may be NULL.
 */
int catalog_add_file(struct catalog *catalog, const char *path, enum file_role role,
		     struct catalog_file **out, struct io *io, struct ckptfs_error *err);

/* A name that a tensor or value already has is -EBADMSG. */
int catalog_add_tensor(struct catalog *catalog, const char *where, const char *name, size_t len,
		       enum ckptfs_dtype dtype, int ndim, const int64_t *shape, struct tensor **out,
		       struct ckptfs_error *err);
int catalog_add_value(struct catalog *catalog, const char *where, const char *name, size_t len,
		      struct value **out, struct ckptfs_error *err);
/* The first asset of a name wins. */
int catalog_add_asset(struct catalog *catalog, const char *name, const struct bytes *bytes,
		      struct ckptfs_error *err);

/* A tensor with the dtypes of `like`, for catalog/derive.h. The catalog does not list it. */
int catalog_derive_tensor(struct catalog *catalog, const char *name, const struct tensor *like,
			  int ndim, const int64_t *shape, struct tensor **out,
			  struct ckptfs_error *err);

/*
 * `start` and `size` may both be NULL for the whole tensor. `*out` is valid until the tensor's
 * next chunk is added, and is NULL for an empty chunk, which is dropped. Of chunks with the same
 * box, sealing keeps that of the lowest rank. The item must lie inside its store.
 */
int catalog_add_chunk(struct catalog *catalog, struct tensor *tensor, const int64_t *start,
		      const int64_t *size, const struct item *item, struct chunk **out,
		      struct ckptfs_error *err);

/*
 * Says where a chunk's cells lie; NULL `strides` means row-major without gaps. They must stay in
 * the `room` bytes from `offset`, and in the store. Thread-safe: the first layout given wins.
 */
int chunk_place(const struct tensor *tensor, struct chunk *chunk, const struct store *store,
		uint64_t offset, uint64_t room, const int64_t *strides, unsigned fixups,
		struct ckptfs_error *err);

/* Describes a range of a store as a value's or an asset's bytes. */
int catalog_store_bytes(struct catalog *catalog, const struct store *store, uint64_t offset,
			uint64_t size, struct bytes *out, struct ckptfs_error *err);

/*
 * Sorts and indexes the chunks, refuses overlaps, and finds holes. A reader for which a hole means
 * an unfinished save calls it early; otherwise sealing does.
 */
int tensor_seal(struct catalog *catalog, struct tensor *tensor, struct ckptfs_error *err);

/* Applies select, exclude, strip, dtype and keep, seals the tensors, and finds ties. */
int catalog_seal(struct catalog *catalog, const struct ckptfs_options *options,
		 struct ckptfs_error *err);
