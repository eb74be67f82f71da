/* Help for a name that was mistyped. */
#pragma once

#include "catalog/catalog.h"

/* Yields -ENOENT, with a message that offers the nearest names of tensors and values. */
int no_such_entry(const struct catalog *catalog, const char *name, struct ckptfs_error *err);
