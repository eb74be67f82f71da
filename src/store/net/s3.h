/* s3://BUCKET/KEY, on AWS or on whatever AWS_ENDPOINT_URL names. */
#pragma once

#include "store/net/remote.h"

/*
 * remote_request("s3://...") is signed, whatever its `method`, `query`, `extra` and `body`, and
 * finds the bucket's region. A bucket's own requests are for "s3://BUCKET".
 */

/* For a `judge` of one's own to fall back on. It also reads an error that came with status 200. */
int s3_judge(struct http_request *request, struct ckptfs_error *err);
