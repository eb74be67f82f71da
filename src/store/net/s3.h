/* s3://BUCKET/KEY, on AWS or on whatever AWS_ENDPOINT_URL names. */
#pragma once

#include "store/net/service.h"

extern const struct service service_s3;

/*
 * It is signed, whatever its `extra` and `body` become, and finds the bucket's region. A bucket's
 * own requests are for "s3://BUCKET".
 */
struct http_request s3_request(const char *url, const char *method, const char *query);
/* Adds one that is tried only a few times and ends no other. Without memory, it is left out. */
void s3_add_brief(struct http_requests *requests, struct http_request request, const void *arg);
/* For a `judge` of one's own to fall back on. It also reads an error that came with status 200. */
int s3_judge(struct http_request *request, struct ckptfs_error *err);

/* The back end's `remove`. */
int s3_remove(const struct string_list *urls, struct ckptfs_error *err);

/* For the fuzzer too. `prefix` is the folder's key and a slash, or is empty. */
int s3_parse_page(const struct buf *body, const char *prefix, struct buf *next,
		  struct objects *found, struct ckptfs_error *err);
