/* The connections of this process. A thread takes some for a while, and leaves them open. */
#pragma once

#include "store/net/libraries.h"

struct session {
	CURLM *multi;
	struct session *next;
};

/* NULL when out of memory. */
struct session *session_take(void);
void session_return(struct session *session);

/* How many requests it may have in flight, given the other sessions that are taken now. */
unsigned session_share(struct session *session);

/* A handle with what all requests share. `ca_file` may be NULL. `name` is for messages. */
int session_new_handle(const char *url, const char *ca_file, const char *name, CURL **out,
		       struct ckptfs_error *err);
