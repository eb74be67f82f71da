/* The checkpoints of a run, step by step. */
#pragma once

#include "base/error.h"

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
