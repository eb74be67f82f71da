/* What a server's reply says. */
#pragma once

#include "base/error.h"

#define HTTP_UNKNOWN_SIZE UINT64_MAX

struct http_reply {
	int status;
	struct buf headers; /* each ends in a NUL; use http_reply_header() */
	struct buf body;
	uint64_t total; /* the size of the whole of which a range was asked for */
};

/* A header's value; "" if there is none. */
const char *http_reply_header(const struct http_reply *reply, const char *name);

/* Takes one line of a reply's head. */
void http_reply_add_line(struct http_reply *reply, const char *line, size_t len);
/* Checks that a success answers the range from `offset` to `end`, and sets its `total`. */
int http_reply_check_range(struct http_reply *reply, const char *name, uint64_t offset,
			   uint64_t end, struct ckptfs_error *err);
/* How long it asks us to wait, in nanoseconds. */
uint64_t http_reply_pause(const struct http_reply *reply);
void http_reply_free(struct http_reply *reply);
