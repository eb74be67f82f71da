/* Enters what DCP's metadata files describe into a catalog. */
#pragma once

#include "format/format.h"
#include "format/pickle.h"

/*
 * Adds the tensors, chunks and values of one metadata pickle, read from `where`. With `merge`,
 * an entry may be there already from another rank's.
 */
int dcp_metadata_add(struct catalog *catalog, const struct pickle *pickle, const char *where,
		     bool merge, struct ckptfs_error *err);
