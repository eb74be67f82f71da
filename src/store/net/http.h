/*
 * HTTP requests, many at once on the calling thread. What may pass is tried again within a bound,
 * and a straggler is asked for a second time.
 */
#pragma once

#include "store/net/request.h"

/* Returns the first failure. Cancelling the progress that the thread watches ends it. */
int http_run(struct http_request *requests, size_t count, struct ckptfs_error *err);
