/* The engine: the workers, the pool and the GPUs that transfers share. Thread-safe. */
#pragma once

#include "base/gate.h"
#include "base/options.h"
#include "catalog/catalog.h"
#include "engine/pool.h"
#include "store/io.h"

enum engine_flag {
	ENGINE_DAEMON = 1,   /* has a cache, and reads around the page cache by default */
	ENGINE_KEEP_GPU = 2, /* keeps its contexts between loads */
};

struct engine {
	struct engine_settings settings; /* with the defaults filled in */
	unsigned flags;
	unsigned cpus;	   /* the width for work that waits for no storage */
	unsigned crowding; /* how many of its threads run on the last quarter of the cores */
	struct workers *workers;
	struct pool *pool;
	struct gpus *gpus; /* between engine_hold_gpus() and engine_release_gpus() */
	struct tally tally;
	/* private */
	bool threads_given;
	_Atomic uint64_t available_memory;
	_Atomic uint64_t busy_at;   /* when a transfer last began or ended */
	_Atomic unsigned transfers; /* running now */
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

/* Whether its tensors lie on a server, so that each read waits long and many must overlap. */
bool catalog_is_far(const struct catalog *catalog);
/* How many threads should read that catalog's files. */
unsigned engine_width(struct engine *engine, const struct catalog *catalog);
/* As of the first call, or of the last engine_tend(). */
uint64_t engine_available_memory(struct engine *engine);

/* A reader of that catalog's files, which counts in `tally`. NULL when out of memory. */
struct io *engine_take_io(struct engine *engine, const struct catalog *catalog,
			  struct tally *tally);
/* Closes its file. */
void engine_return_io(struct engine *engine, struct io *io);

/* Whether it has a context, or keeps the one that it makes. */
bool engine_has_gpu_at_hand(struct engine *engine);
void engine_hold_gpus(struct engine *engine);
/* With `now`, the last holder also closes the contexts, unless the engine keeps them. */
void engine_release_gpus(struct engine *engine, bool now);

/*
 * For the daemon, once a second: lets go of idle GPUs, and of memory when it is idle or short.
 * While it is idle, it codes the cache, for up to half a second. Returns the time that other
 * memory must have been used after in order to stay.
 */
uint64_t engine_tend(struct engine *engine);
