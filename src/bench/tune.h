/* Searches for the settings that read fastest, and finds what holds a load back. */
#pragma once

#include "bench/bench.h"

enum limit { LIMIT_DISK, LIMIT_CPU, LIMIT_PCIE, LIMIT_COUNT };

/* Speeds are in bytes a second, over all targets. */
struct tuning {
	struct engine_settings best, start;
	double best_speed, start_speed;
	double ceilings[LIMIT_COUNT]; /* what each would allow by itself; 0 for PCIe without a GPU
				       */
	enum limit limit;
};

/* Starts from a trial's settings, and takes about `seconds`. */
int bench_tune(struct bench *bench, const struct trial *start, unsigned seconds,
	       struct tuning *tuning, struct ckptfs_error *err);
