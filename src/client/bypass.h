/*
 * A mount has nothing to add to a load while the page cache holds the whole checkpoint, unless its
 * daemon has the bytes or a GPU context at hand. The daemon then names the source, and the caller
 * reads that like a plain path, with its own rights.
 */
#pragma once

#include <ckptfs/ioctl.h>

#include "engine/engine.h"

/* The daemon's side: answers CKPTFS_IOC_SOURCE. */
void bypass_offer(struct engine *engine, const struct catalog *catalog,
		  struct ckptfs_ioc_source *offer);

/* The caller's side: opens the very files that were offered. NULL if it cannot. */
struct catalog *bypass_open(const struct ckptfs_ioc_source *offer);
