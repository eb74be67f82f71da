/* Which tensors the dtype option applies to. */
#pragma once

#include "catalog/catalog.h"

/*
 * Shows the tensors as `dtype`, except those that a cast would damage: counters, scalars, and what
 * says how quantized values are to be read. It goes by the stored names, so call it before `strip`.
 */
int catalog_cast(struct catalog *catalog, enum ckptfs_dtype dtype, struct ckptfs_error *err);
