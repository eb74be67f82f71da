/*
 * A second save to a folder replaces the data files while the old metadata or index stands, and
 * the mix of two steps parses cleanly. Only the files' times give it away.
 */
#pragma once

#include "catalog/catalog.h"
#include "parse/pickle.h"

/* -EINPROGRESS if that has begun. `files` is one metadata file and then the data files it names. */
int dcp_check_overwrite(const char *folder, struct catalog_file *const *files, size_t count,
			const struct pickle *metadata, struct ckptfs_error *err);
/* The same for save_pretrained, in a catalog whose files so far are an index and its shards. */
int shards_check_overwrite(const struct catalog *catalog, struct ckptfs_error *err);
