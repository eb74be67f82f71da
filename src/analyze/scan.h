/*
 * Reads tensors, alone or in pairs, in pieces that fit a core's cache, and measures the pieces on
 * all cores. Results are merged in the order of the pieces, so they do not depend on the threads.
 */
#pragma once

#include "engine/transfer.h"

/* A tensor, or two of one shape. */
struct subject {
	const struct tensor *tensors[2];
	void *total; /* the caller's */
};

struct piece {
	const struct subject *subject;
	const struct chunk *chunk; /* that holds it; of no use for a pair */
	uint64_t count;		   /* of values */
	/* private */
	struct box box;
	uint64_t first; /* in a ragged tensor, which has no boxes */
};

struct scan {
	struct engine *engine;
	const struct catalog *catalogs[2]; /* the second is NULL unless the scan is of pairs */
	struct progress *progress;	   /* may be NULL */
	size_t result_size;
	/* Called on many threads. `result` starts as zeros. */
	void (*measure)(const struct piece *piece, const void *const data[2], void *result);
	/* 0 or -ENOMEM. */
	int (*merge)(const struct piece *piece, const void *result);
};

int scan_run(const struct scan *scan, const struct subject *subjects, size_t count,
	     struct ckptfs_error *err);
