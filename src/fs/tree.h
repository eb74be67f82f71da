/* Which folders and files of the source the mount shows. */
#pragma once

#include "format/format.h"
#include "fs/resolve.h"

/* format_survey(), unless that might follow a symlink into the mount. */
int tree_survey(const struct path_rules *rules, const char *path, struct survey *survey,
		struct ckptfs_error *err);

/* Whether a path, resolved as `found`, is a checkpoint or a folder that may lead to one. */
bool tree_shows(const struct path_rules *rules, const char *path, const struct resolved *found);

/* Changes whenever a name comes or goes in a folder that was searched for assets. */
uint64_t tree_asset_folders(const struct catalog *catalog);
