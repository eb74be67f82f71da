/* Writing the header of a safetensors file: its length, JSON, and spaces that align the data. */
#pragma once

#include "base/buf.h"
#include "catalog/catalog.h"

/* Loaders of Hugging Face models want it. */
#define USUAL_METADATA "{\"format\":\"pt\"}"
/* The safetensors library reads no longer header, and a page is left for its ends. */
#define SAFETENSORS_HEADER_ROOM ((uint64_t)100 * 1000 * 1000 - IO_ALIGN)

/* Refuses what the format cannot hold. `path` is the file to blame. */
int safetensors_check(const char *path, const struct tensor *tensor, const char *name, size_t len,
		      struct ckptfs_error *err);
/* The order of the data. The widest dtypes come first, which aligns every tensor for mmap. */
int safetensors_compare(const struct tensor *a, const struct tensor *b);

void safetensors_begin(struct buf *head);
/* The tensor's bytes begin at `offset` in the data. */
void safetensors_add(struct buf *head, const struct tensor *tensor, const char *name, size_t len,
		     uint64_t offset);
/* The caller follows `head` with the metadata, a JSON object of that size, and a closing brace. */
int safetensors_end(struct buf *head, uint64_t metadata_size, struct ckptfs_error *err);
