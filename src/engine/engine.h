/* The engine: the workers, the pool and the GPUs that transfers share. Thread-safe. */
#pragma once

#include "base/options.h"
#include "engine/pool.h"
#include "engine/workers.h"

/* Where bytes came from and how they travelled. */
struct tally {
	_Atomic uint64_t disk, page_cache, cache; /* bytes read, by where they were found */
	_Atomic uint64_t delivered, uploaded;	  /* bytes written: anywhere, and to GPUs */
	_Atomic unsigned paths;			  /* a set of enum path */
};

enum path {
	PATH_URING = 1,
	PATH_PREAD = 2,
	PATH_DIRECT = 4,
	PATH_BUFFERED = 8,
	PATH_UNPINNED = 16,
	PATH_CUFILE = 32,
	PATH_GDS = 64, /* libcufile could not have fallen back to a copy */
};

enum engine_flag {
	ENGINE_DAEMON = 1,   /* has a cache, and reads around the page cache by default */
	ENGINE_KEEP_GPU = 2, /* keeps its contexts between loads */
};

struct engine {
	struct engine_settings settings; /* with the defaults filled in */
	unsigned flags;
	unsigned cpus; /* the width for work that waits for no storage */
	struct workers *workers;
	struct pool *pool;
	struct gpus *gpus; /* between engine_hold_gpus() and engine_release_gpus() */
	struct tally tally;
	/* private */
	_Atomic uint64_t available_memory;
	_Atomic uint64_t busy_at; /* when a transfer last began */
	pthread_mutex_t gpu_lock;
	unsigned gpu_holders;
	uint64_t gpu_idle_since;
	struct readers *readers;
};

/* Starts no thread and maps no slot until one is needed. `settings` may be NULL. */
int engine_new(const struct engine_settings *settings, unsigned flags, struct engine **out,
	       struct ckptfs_error *err);
void engine_free(struct engine *engine);
DEFINE_CLEANUP(struct engine, engine_free)

/* As of the first call, or of the last engine_tend(). */
uint64_t engine_available_memory(struct engine *engine);

void engine_hold_gpus(struct engine *engine);
/* With `now`, the last holder also closes the contexts, unless the engine keeps them. */
void engine_release_gpus(struct engine *engine, bool now);

/* For the daemon, once a second: lets go of idle GPUs, and of memory when it is idle or short. */
void engine_tend(struct engine *engine);
