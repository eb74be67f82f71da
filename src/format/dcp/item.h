/* What DCP's data files hold: for each chunk and each value, a torch.save zip of its own. */
#pragma once

#include "format/format.h"

enum dcp_item_kind { DCP_ZIP, DCP_ZSTD, DCP_SAFETENSORS, DCP_DISPUTED };

/* The catalog's `locate`. Its `state` is a struct zstd_stores, if any item is compressed. */
int dcp_locate(const struct catalog *catalog, const struct tensor *tensor, struct chunk *chunk,
	       const struct source *item, struct ckptfs_error *err);

int dcp_verify(const struct catalog *catalog,
	       void (*damaged)(void *arg, const struct ckptfs_error *fault), void *arg,
	       struct ckptfs_error *err);
