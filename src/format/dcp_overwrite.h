/*
 * A second dcp.save to a folder rewrites the data files in place while the old metadata stands, and
 * the mix of two steps parses cleanly. Only the files' times give it away.
 */
#pragma once

#include "catalog/catalog.h"
#include "format/pickle.h"

/* -EINPROGRESS if that has begun. `files` is one metadata file and then the data files it names. */
int dcp_check_overwrite(const char *folder, struct catalog_file *const *files, size_t count,
			const struct pickle *metadata, struct ckptfs_error *err);
