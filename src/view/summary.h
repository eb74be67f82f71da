/* What `ckptfs ls` and a mount's summary and manifest.json say of a checkpoint. */
#pragma once

#include "catalog/catalog.h"
#include "engine/engine.h"

struct totals {
	uint64_t bytes; /* tied tensors count once */
	size_t chunks, incomplete;
};

struct totals catalog_totals(const struct catalog *catalog);
/* Appends the summary. `look` is a set of enum columns_look. */
int summary_print(struct engine *engine, const struct catalog *catalog, unsigned look,
		  struct buf *out, struct ckptfs_error *err);
void manifest_print(const struct catalog *catalog, struct buf *out);
