/*
 * Brings destinations that hold an earlier checkpoint up to a delta, by adding the changes in
 * between. It fetches and checks all of them first, so that a failure then has written nothing.
 */
#pragma once

#include "engine/transfer.h"

/* The memory that updates hold their changes in. It stays pinned for the next. Zero is none. */
struct hold {
	ARRAY(struct slot *) slots;
	size_t used;	 /* slots */
	uint64_t filled; /* bytes of the last of those */
};

void hold_free(struct hold *hold, struct pool *pool);

struct update;

/*
 * The transfer's destinations hold what the same requests gave from the pack whose id is `since`,
 * with no cast. Sets `taken` for those that an update can serve, and fetches what they need.
 */
int update_fetch(const struct transfer *transfer, uint64_t since, struct hold *hold, bool *taken,
		 struct update **out, struct ckptfs_error *err);
/* Serves those that are still `taken`. It cannot be cancelled, and fails only if a GPU does. */
int update_apply(struct update *update, const bool *taken, struct ckptfs_error *err);
void update_free(struct update *update);
DEFINE_CLEANUP(struct update, update_free)
