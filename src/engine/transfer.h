/* A transfer takes requests down the whole road: locate, plan, read, decode, convert, copy. */
#pragma once

#include "engine/order.h"

/*
 * Blocks until every byte has arrived. Requests, layouts and coverage are checked before the first
 * copy, and each file after it was read. Whatever the result, no copy is in flight afterwards.
 */
int transfer_run(const struct transfer *transfer, struct ckptfs_error *err);
