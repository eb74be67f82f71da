/* Reads a whole checkpoint for the sake of a cache. */
#pragma once

#include "engine/transfer.h"

/* Sets the total of `progress`. `tally` may be NULL. */
int warm_checkpoint(struct engine *engine, const struct catalog *catalog, enum keep keep,
		    struct progress *progress, struct tally *tally, struct ckptfs_error *err);
