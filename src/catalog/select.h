/* The options that choose, rename and cast a catalog's entries. */
#pragma once

#include "base/options.h"
#include "catalog/catalog.h"

int catalog_select(struct catalog *catalog, const struct ckptfs_options *options,
		   struct ckptfs_error *err);
