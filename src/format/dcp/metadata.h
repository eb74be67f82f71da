/* Enters what DCP's metadata files describe into a catalog. */
#pragma once

#include "format/ranks.h"
#include "parse/pickle.h"

/*
 * Adds the tensors, chunks and values of one metadata pickle, read from `where`. With `ranks`,
 * it is one rank's, and an entry may be there already from a lower rank's.
 */
int dcp_metadata_add(struct catalog *catalog, const struct pickle *pickle, const char *where,
		     struct ranks *ranks, struct ckptfs_error *err);
