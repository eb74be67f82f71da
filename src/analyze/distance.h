/* How far apart two arrays of numbers are, whatever their dtypes. */
#pragma once

#include "base/dtype.h"

/* Elements match if |a - b| <= absolute + relative * |b|, or if both are NaN or the same Inf. */
struct tolerance {
	double absolute, relative;
};

struct distance {
	uint64_t mismatches;
	uint64_t unmeasured; /* of those: with a NaN or Inf, or F6. The rest leaves them out. */
	uint64_t skipped;    /* values with the same bytes, which `reference` lacks */
	long double max_abs;
	long double squares, reference; /* the sums of |a - b|^2 and of |b|^2 */
};

/* Two aligned arrays of `count` values. F6 goes only with its own dtype. */
struct pairs {
	enum ckptfs_dtype dtypes[2];
	const void *data[2];
	uint64_t count;
	struct tolerance tolerance;
};

void distance_add(struct distance *total, const struct pairs *pairs);
void distance_join(struct distance *total, const struct distance *part);
/* The L2 norm of a - b over that of b. */
long double distance_relative(const struct distance *distance);
