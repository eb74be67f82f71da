/*
 * The memory that snapshots lie in, and all else that is slow to set up for one: the engine with
 * its threads and kernels, and a little memory on each device. Writers use it again and again.
 */
#pragma once

#include <sys/queue.h>

#include "engine/engine.h"

#define TRAY_SIZE (64 * MIB) /* pinning costs less by the byte in large pieces */

/* One thread fills it from the front. It is empty again once it has no users. */
struct tray {
	uint8_t *data;
	uint64_t size, used;
	unsigned users;
	struct gpu *pinned_by;
	SLIST_ENTRY(tray) link;
};

struct scratch {
	struct gpu *gpu;
	uint64_t address; /* 0 if the device cannot code frames */
};

struct ckptfs_staging {
	struct engine *engine;
	/* Over the rest, and over the state of the snapshots. */
	pthread_mutex_t lock;
	pthread_cond_t changed;
	uint64_t limit, mapped;
	SLIST_HEAD(, tray) empty;
	/* The snapshot that these threads are filling has the scratches to itself. */
	unsigned copiers;
	ARRAY(struct scratch) scratches;
	_Atomic(struct recall *) recall; /* between the steps of a series */
};

DEFINE_CLEANUP(struct ckptfs_staging, ckptfs_staging_free)

/* With the lock held: a tray with one user, and `least` bytes or more. NULL if there is no room. */
struct tray *staging_take(struct ckptfs_staging *staging, uint64_t least, uint64_t wanted);
/* With the lock held: takes one user from the tray, which may be NULL. */
void staging_release(struct ckptfs_staging *staging, struct tray *tray);
/* Pins it if it is not yet; false if that is refused. */
bool tray_pin(struct tray *tray, struct gpu *gpu);

/* Memory on that device for its kernel to code frames into, of one `size` at every call; or 0. */
uint64_t staging_scratch(struct ckptfs_staging *staging, struct gpu *gpu, uint64_t size);
