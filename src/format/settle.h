/* What becomes of the entries that a save's ranks do not all have, or do not agree on. */
#pragma once

#include "format/ranks.h"

/* Compares the copies after the last rank, and parts those that differ. */
int ranks_settle(struct ranks *ranks, struct ckptfs_error *err);
