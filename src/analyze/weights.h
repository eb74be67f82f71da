/* How large a step's weights are, and how far they moved from another's. */
#pragma once

#include "analyze/stats.h"

/*
 * The weights are the floating-point tensors that are not an optimizer's, and tied ones count once.
 * These give the L2 norm of them all, and of their difference from another checkpoint's. That is
 * NaN if any value is not finite, or if there are none that correspond.
 */
long double weights_norm(const struct catalog *catalog, const struct stats_list *stats);
int weights_distance(struct engine *engine, const struct catalog *catalog,
		     const struct catalog *before, struct progress *progress, long double *out,
		     struct ckptfs_error *err);
