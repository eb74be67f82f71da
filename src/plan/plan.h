/*
 * The planner: a pure function from requests to copies in the order of the stores, and from those
 * to the blocks to read. Its memory follows the number of chunks met, not their size.
 */
#pragma once

#include "plan/copy.h"
#include "plan/request.h"

struct chunk_ref {
	const struct tensor *tensor;
	struct chunk *chunk;
	size_t request;
};

struct chunk_refs {
	struct chunk_ref *items;
	size_t count, capacity;
};

/* Lists the chunks that must be located before the requests can be planned, with repeats. */
int plan_list_unlocated(const struct request *requests, size_t count, struct chunk_refs *out,
			struct ckptfs_error *err);

/* Where one request meets one chunk. */
struct piece {
	const struct store *store;
	uint64_t first, last; /* where its first and last cells start in the store */
	const void *copy;     /* the leading `copy_size` bytes of a struct copy */
	size_t copy_size;
	size_t request;
};

struct plan {
	const struct request *requests;
	ARRAY(struct piece) pieces; /* by store, then by `first` */
	uint64_t bytes;		    /* that it writes; identical requests count once */
	struct arena arena;
};

/* Takes checked requests whose chunks are located. -EBADMSG if no chunk holds a wanted element. */
int plan_build(struct plan *plan, const struct catalog *catalog, const struct request *requests,
	       size_t count, struct ckptfs_error *err);
void plan_free(struct plan *plan);

/* The average length of the stretches of its stores that it reads with no gap of a block. */
uint64_t plan_stretch(const struct plan *plan);

/* One block of one store, and a range of pieces that includes all that read from it. */
struct unit {
	const struct store *store;
	uint64_t block;
	size_t first_piece, end_piece;
};

/* Moves to the plan's next unit, or to its first if `unit` is zero. False at the end. */
bool plan_next_unit(const struct plan *plan, struct unit *unit);

/* Visits a unit's copies out of a range of its store, with `from` counted from `base`. */
int unit_copies(const struct plan *plan, const struct unit *unit, uint64_t base, uint64_t size,
		int (*visit)(void *arg, const struct request *request, struct copy *copy),
		void *arg);
