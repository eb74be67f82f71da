/* Notices assets that appear after a checkpoint was opened. */
#pragma once

#include "base/options.h"
#include "catalog/catalog.h"

/* Changes whenever a name comes or goes in a folder that may hold the checkpoint's assets. */
uint64_t asset_folders_stamp(const char *checkpoint, bool is_folder,
			     const struct ckptfs_options *options);
/* Whether those folders have no asset that the catalog lacks. */
bool assets_are_current(const struct catalog *catalog, bool is_folder,
			const struct ckptfs_options *options);
