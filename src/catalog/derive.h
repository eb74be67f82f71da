/* Tensors made of parts of other tensors. Only chunks are described anew: no byte is copied. */
#pragma once

#include "catalog/build.h"

/*
 * Rows of a sealed tensor, as rows of another that has the source's last dimensions. The source's
 * earlier dimensions are each fixed at one index.
 */
struct excerpt {
	const struct tensor *source;
	int64_t indexes[CKPTFS_MAX_DIMS];
	int64_t first, step, count; /* of the source's rows. The step is 1 or 2 */
	int64_t to;		    /* the row that the first becomes */
};

/* Where a chunk lies in the chunk that it is cut from. */
struct derivation {
	const struct tensor *tensor;
	struct chunk *chunk;
	int64_t step;	 /* between rows */
	int64_t first[]; /* one term for each of the source's dimensions */
};

/* Another name for a sealed tensor, which the catalog owns but does not list. */
int catalog_alias_tensor(struct catalog *catalog, const char *name, size_t len,
			 const struct tensor *tensor, struct tensor **out,
			 struct ckptfs_error *err);
/* Makes a sealed catalog list these tensors of its own, and no other entry. It takes the list. */
int catalog_list_only(struct catalog *catalog, struct tensor_list *tensors,
		      struct ckptfs_error *err);

/* The excerpt must lie inside both tensors, whose values must fill whole bytes. */
int tensor_add_excerpt(struct catalog *catalog, struct tensor *tensor,
		       const struct excerpt *excerpt, struct ckptfs_error *err);

/* Gives a derived chunk its layout, once its source has one. Thread-safe. */
int chunk_place_derived(const struct tensor *tensor, struct chunk *chunk, struct ckptfs_error *err);
