/* Times the engine's reads and the writer's writes on several targets at once. */
#pragma once

#include "bench/target.h"

#define BENCH_MAX_TARGETS 64
#define BENCH_MAX_LOOPS 1000

enum operation {
	OPERATION_READ,
	OPERATION_WRITE,
	OPERATION_FETCH,  /* read, but deliver nothing */
	OPERATION_UPLOAD, /* pinned memory to the GPU, without reading */
};

struct trial {
	enum operation operation;
	struct engine_settings settings;
	bool sequential; /* one round of requests ends, and is uploaded, before the next begins */
	unsigned loops;
	uint64_t limit; /* the most bytes of each target to read, or 0 for all */
};

struct speed {
	uint64_t bytes;
	double seconds;
	uint64_t cached; /* bytes that the page cache supplied */
	unsigned paths;	 /* a set of enum path */
};

/* A trial's median loop. */
struct result {
	struct trial trial; /* with the defaults filled in */
	struct speed total, each[BENCH_MAX_TARGETS];
	double cpu_seconds;
};

/* Set the fields up to `count`, and zero the rest. */
struct bench {
	bool validate;
	struct target targets[BENCH_MAX_TARGETS];
	size_t count;
	struct progress *progress;
	unsigned cpus;
	ARRAY(struct result) results;
};

static inline double speed_of(const struct speed *speed)
{
	return speed->bytes ? (double)speed->bytes / speed->seconds : 0;
}

/* Opens the targets; a folder has no file to read before the first write. */
int bench_open(struct bench *bench, uint64_t size, struct ckptfs_error *err);
/* Closes the targets, and keeps the results. */
void bench_close(struct bench *bench);
/* The bytes that one loop of an operation moves. */
uint64_t bench_bytes(const struct bench *bench, enum operation operation);
/* Adds a result, and copies it to `out` if given; does nothing if no target has a part. */
int bench_run(struct bench *bench, const struct trial *trial, struct result *out,
	      struct ckptfs_error *err);
