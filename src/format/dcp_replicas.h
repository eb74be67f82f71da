/* Entries that several ranks hold, in a DCP checkpoint with metadata for each rank. */
#pragma once

#include "format/format.h"

/* -EINPROGRESS if two ranks' items of a step counter differ. `compared` starts at 0 for a rank. */
int dcp_require_same_step(const char *name, const struct item *known, const struct item *item,
			  size_t *compared, struct ckptfs_error *err);
/* Marks the tensor as disputed if its last chunk, like its first, is all of it and they differ. */
int dcp_compare_replicas(struct tensor *tensor, struct ckptfs_error *err);
/* Refuses a disputed tensor, unless the options have left it out. */
int dcp_check_disputes(const struct catalog *catalog, struct ckptfs_error *err);
