/* What DCP's data files hold: for each chunk and each value, a torch.save zip of its own. */
#pragma once

#include "format/audit.h"
#include "format/ranks.h"

enum dcp_item_kind { DCP_ZIP, DCP_ZSTD, DCP_SAFETENSORS };

/* The catalog's `locate`. Its `state` is a struct zstd_stores, if any item is compressed. */
int dcp_locate(const struct catalog *catalog, const struct tensor *tensor, struct chunk *chunk,
	       const struct source *item, struct ckptfs_error *err);

/* The `match` of struct ranks. */
int dcp_copies_match(struct ranks *ranks, const struct tensor *tensor, const struct chunk *lowest,
		     const struct chunk *own, struct ckptfs_error *err);

int dcp_verify(struct audit *audit, struct ckptfs_error *err);
