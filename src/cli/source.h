/* What a command that makes a lasting copy asks of its source, beyond what a load does. */
#pragma once

#include "base/options.h"
#include "base/progress.h"
#include "catalog/catalog.h"

struct copied {
	struct catalog *catalog;
	const struct engine_settings *settings;
};

/* Before any of it is read. From here on, a cast that overflows fails. */
int source_guard(const struct copied *source, struct ckptfs_error *err);
/* Checks the CRCs of a struct copied, once all has been read and before the copy gets its name. */
int source_approve(void *source, struct progress *progress, struct ckptfs_error *err);

/* Refuses weights that each rank has its own of, since no model would find them. */
int source_refuse_rank_weights(const struct catalog *catalog, struct ckptfs_error *err);
