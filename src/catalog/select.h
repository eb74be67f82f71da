/* The options that choose, rename and cast a catalog's entries. */
#pragma once

#include "base/options.h"
#include "catalog/catalog.h"

int catalog_select(struct catalog *catalog, const struct ckptfs_options *options,
		   struct ckptfs_error *err);

/* An entry that ranks saved differently is listed for each, as NAME@rankN. */
#define RANK_MARK "@rank"

/* The length of NAME in such a name; `len` for any other. */
size_t shared_name_len(const char *name, size_t len);
