/* Keeps what safetensors files say in `__metadata__`, such as a LoRA's settings. */
#pragma once

#include "catalog/build.h"
#include "format/safetensors/header.h"

/* Merges a shard's into the catalog's METADATA_ASSET. The first value of a key wins. */
int safetensors_keep_metadata(struct catalog *catalog, const struct safetensors_header *header,
			      struct ckptfs_error *err);
