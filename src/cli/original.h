/* What a command that makes a lasting copy asks of its source, beyond what a load does. */
#pragma once

#include "base/options.h"
#include "base/progress.h"
#include "catalog/catalog.h"

struct original {
	struct catalog *catalog;
	const struct engine_settings *settings;
};

/* Before any of it is read. From here on, a cast that overflows fails. */
int original_guard(const struct original *source, struct ckptfs_error *err);
/* Checks the CRCs of a struct original, once all has been read and before the copy gets its name.
 */
int original_approve(void *source, struct progress *progress, struct ckptfs_error *err);

/* Refuses weights that each rank has its own of, since no model would find them. */
int original_refuse_rank_weights(const struct catalog *catalog, struct ckptfs_error *err);
