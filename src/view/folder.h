/* What the makers of a struct view_folder share. */
#pragma once

#include "view/view.h"

/* Adds a file that has no view yet. `*out` lasts until the next is added. */
int view_folder_add(struct view_folder *folder, const char *name, struct view_file **out,
		    struct ckptfs_error *err);
/* The same for an asset, after those of its subfolders that are new. */
int view_folder_add_asset(struct view_folder *folder, const struct catalog *catalog,
			  const struct asset *asset, struct view_file **out,
			  struct ckptfs_error *err);
/* Refuses an incomplete tensor, which a folder's files cannot express. */
int view_folder_check_tensor(const struct catalog *catalog, const struct tensor *tensor,
			     struct ckptfs_error *err);
