/* Gives entries the names that the rename option makes. */
#pragma once

#include "base/options.h"
#include "catalog/catalog.h"

int catalog_rename(struct catalog *catalog, const struct string_list *renames,
		   struct ckptfs_error *err);
