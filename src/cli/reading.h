/* What ckptfs stats finds in one checkpoint, be it alone or a step of a run. */
#pragma once

#include "analyze/stats.h"

/* Set the first three fields, and for a step `before` and `opened_before`. */
struct reading {
	struct engine *engine;
	const struct ckptfs_options *options;
	const char *path;
	struct catalog *catalog;
	struct stats_list list;
	size_t bad_tensors;
	uint64_t nans, infs;
	/* Of a run's step: the one before it, and how the weights stand. */
	const char *before;
	const struct catalog *opened_before; /* if that is still at hand */
	long double norm, distance;
};

/* Opens the checkpoint and reads all of it, with a progress bar. */
int reading_fill(struct reading *reading, struct ckptfs_error *err);
void reading_free(struct reading *reading);

void reading_add_json(const struct reading *reading, struct buf *out);
/* Says where there is NaN or Inf, or that there is none. */
void reading_add_findings(const struct reading *reading, struct buf *out);
