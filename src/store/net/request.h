/* An HTTP request, and what it has come to. A URL may hold secrets, so no message shows one. */
#pragma once

#include "store/net/reply.h"
#include "store/span.h"

/* From a request's `judge`: try again, after a pause that grows, and within the bound. */
#define HTTP_AGAIN 1

/* Zero is the default of each field after `prepare`. */
struct http_request {
	const char *name; /* the file's path, for messages */
	/* Before each attempt: fills in `url`, `headers` and `secrets`, which are then empty. */
	int (*prepare)(struct http_request *request, struct ckptfs_error *err);
	/*
	 * For a `reply` that is no success: an error, or HTTP_AGAIN with a message in `err` for
	 * when the bound is reached, or 0 to accept it. The default is http_judge().
	 */
	int (*judge)(struct http_request *request, struct ckptfs_error *err);
	/* May refuse a success before any byte of it reaches `spans`. */
	int (*admit)(struct http_request *request, const struct http_reply *reply,
		     struct ckptfs_error *err);
	const void *arg; /* for those three */

	const char *method; /* the default is GET, and only that is asked for twice at once */
	const char *query;  /* for `prepare`: encoded already */
	const char *extra;  /* further headers, each "Name: value\n" */
	const void *body;
	size_t body_size;
	/* With a `length`, a range. It goes to the `spans` that it overlaps, or else to `reply`. */
	uint64_t offset, length;
	const struct span *spans;
	size_t span_count;

	bool follows;	     /* redirects; `secrets` never go to another origin */
	bool optional;	     /* its failure does not end the others */
	bool is_nearby;	     /* a service of this machine: no proxy, and little patience */
	unsigned max_tries;  /* `prepare` may set this */
	struct buf url;	     /* and these four */
	struct buf headers;  /* each "Name: value\n" */
	struct buf secrets;  /* likewise */
	struct buf ca_file;  /* the certificates to trust, if not the usual ones */
	struct buf location; /* where redirects have led. It is tried first, if set */

	struct http_reply reply;
	int rc;
	struct ckptfs_error error; /* if `rc` is negative */

	/* private */
	uint64_t received, not_before;
	unsigned tries, redirects, running;
	bool ended;
};

/* Empties what `prepare` has filled in. */
void http_request_unprepare(struct http_request *request);
/* Also makes it ready to run again. */
void http_request_free(struct http_request *request);

/* Zero is an empty list. */
struct http_requests {
	struct http_request *items;
	size_t count, capacity;
};

void http_requests_free(struct http_requests *requests);

/* Appends "Name: value\n". A line break in the value becomes a space. */
void http_add_header(struct buf *headers, const char *name, const char *value);
/* Judges by the status alone. */
int http_judge(struct http_request *request, struct ckptfs_error *err);
/* The same, with the cause in the server's own words. */
int http_refusal(const struct http_request *request, const char *cause, struct ckptfs_error *err);
