/* What a tensor's values are like: their range, their spread, and any NaN or Inf. */
#pragma once

#include "base/buf.h"
#include "catalog/catalog.h"
#include "engine/engine.h"

/* Reads the whole tensor and appends the text of stats/FQN. `progress` may be NULL. */
int stats_text(struct engine *engine, const struct catalog *catalog, const struct tensor *tensor,
	       struct progress *progress, struct buf *out, struct ckptfs_error *err);
