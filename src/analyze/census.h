/* The range and spread of an array of numbers, whatever its dtype. */
#pragma once

#include "base/dtype.h"

/* Of the finite values; for complex ones, of their magnitudes. Zero is that of no values. */
struct moments {
	uint64_t count, zeros;
	long double min, max, mean;
	long double squares; /* the sum of squared distances from the mean */
};

struct census {
	struct moments finite;
	uint64_t nans, infs;
};

/* Takes `count` values of aligned `data`. Those of F6 are not counted. */
void census_add(struct census *census, enum ckptfs_dtype dtype, const void *data, uint64_t count);
void census_join(struct census *total, const struct census *part);
