/* What the writer needs of the pack reader, to commit a folder. */
#pragma once

#include "catalog/build.h"
#include "format/pack/stored.h"

/* Adds one part of a save in the catalog's folder, and gives its header's checksum. */
int pack_add_part(struct catalog *catalog, uint64_t save_id, uint32_t part, uint64_t *checksum,
		  struct ckptfs_error *err);
/* Says that those will be added next. */
void pack_expect_parts(const struct catalog *catalog, uint64_t save_id, size_t parts);

/* Reads the folder's commit file, whose version the catalog keeps. The caller frees `*checksums`.
 */
int pack_read_commit(struct catalog *catalog, uint64_t *save_id, uint64_t **checksums,
		     size_t *parts, struct ckptfs_error *err);
