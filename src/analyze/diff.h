/* Compares two checkpoints by value, whatever their formats and shardings. */
#pragma once

#include "analyze/distance.h"
#include "catalog/catalog.h"
#include "engine/engine.h"

/* From the worst to the best. */
enum verdict {
	DIFF_SHAPE,
	DIFF_DTYPE,   /* of different kinds, such as integer and float */
	DIFF_NUMBERS, /* some lie further apart than the tolerance */
	DIFF_VALUE,   /* an entry that is no tensor */
	DIFF_ONLY_A,
	DIFF_ONLY_B,
	DIFF_UNSURE, /* a value that is the same as far as it can be read */
	DIFF_CLOSE,  /* within the tolerance */
	DIFF_EQUAL,
};

struct diff_entry {
	const char *name;
	size_t name_len;
	enum verdict verdict;
	const struct tensor *tensors[2]; /* NULL where that side has none of this name */
	const struct value *values[2];
	struct distance distance;
	/* private */
	const struct tolerance *tolerance;
	size_t order;
	bool skips; /* over pieces with the same bytes */
};

struct diff {
	struct engine *engine;
	const struct catalog *catalogs[2];
	struct tolerance tolerance;
	/* The verdict on two entries that are no tensors, or an error. Called on many threads. */
	int (*judge_values)(const struct diff *diff, const struct value *const values[2],
			    struct ckptfs_error *err);
	ARRAY(struct diff_entry) entries; /* the result: every name, worst first */
};

/* Adds the bytes to read to the total of `progress`, which may be NULL. */
int diff_run(struct diff *diff, struct progress *progress, struct ckptfs_error *err);
/*
 * For pairs of tensors that the caller has put in `entries`: the L2 norm of all their differences.
 * It is NaN if there are none, if a pair cannot be compared, or if a NaN or Inf is on one side.
 */
int diff_measure(struct diff *diff, struct progress *progress, long double *out,
		 struct ckptfs_error *err);
void diff_free(struct diff *diff);
