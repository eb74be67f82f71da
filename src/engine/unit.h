/* A worker's part in a transfer: one block at a time, from its store to its destinations. */
#pragma once

#include "engine/block.h"

int unit_run(struct worker *worker, const struct unit *unit, struct ckptfs_error *err);
