/* Whether a head that a config ties to the embedding was trained apart from it. */
#pragma once

#include "catalog/catalog.h"

/*
 * 1 if two matrices of one shape are found to differ. Only some rows are read, so that opening
 * stays quick: each step of training changes every row of a head. A delta is judged by the
 * checkpoint at the bottom of its chain, which was trained in the same way.
 */
int matrices_differ(const struct catalog *catalog, const struct tensor *a, const struct tensor *b,
		    struct ckptfs_error *err);
