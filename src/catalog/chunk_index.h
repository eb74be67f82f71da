/* Finds the chunks that meet a box, in time that follows the answer rather than the chunk count. */
#pragma once

#include "catalog/catalog.h"

/* Sets tensor->chunk_index, unless the tensor has so few chunks that it needs none. */
int chunk_index_build(struct tensor *tensor, struct arena *arena);

/* Calls `visit` for each chunk that shares an element with a box; stops at a non-zero result. */
int chunk_index_find(const struct tensor *tensor, const int64_t *start, const int64_t *size,
		     int (*visit)(void *arg, struct chunk *chunk), void *arg);
/* One of those chunks, or NULL. */
struct chunk *chunk_index_any(const struct tensor *tensor, const int64_t *start,
			      const int64_t *size);
