/* The checkpoints of a run, step by step, and how far the weights moved between two of them. */
#pragma once

#include "analyze/stats.h"

struct run_item {
	char *path;
	/* It lies in the folder of an earlier item and is part of that step, as optimizer.pt is. */
	bool is_part;
	size_t order; /* private */
};

/* In step order. A checkpoint in the run's own folder is its final model, so it comes last. */
struct steps {
	struct run_item *items;
	size_t count, capacity;
	bool is_run; /* or else the path is one checkpoint, which may have parts */
};

int steps_find(const char *path, struct steps *steps, struct ckptfs_error *err);
void steps_free(struct steps *steps);

/* The last step whose path differs only in numbers, or else the last; NULL for the first. */
const char *steps_before(const struct steps *steps, size_t index);

/*
 * The weights are the floating-point tensors that are not an optimizer's, and tied ones count once.
 * These give the L2 norm of them all, and of their difference from another checkpoint's. That is
 * NaN if any value is not finite, or if there are none that correspond.
 */
long double weights_norm(const struct catalog *catalog, const struct stats_list *stats);
int weights_distance(struct engine *engine, const struct catalog *catalog,
		     const struct catalog *before, struct progress *progress, long double *out,
		     struct ckptfs_error *err);
