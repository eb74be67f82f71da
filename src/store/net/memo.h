/* What this process remembers of servers' answers. Thread-safe, and safe across fork. */
#pragma once

#include "base/buf.h"

/* Each has its own limit, past which what was put first is forgotten. */
enum memo {
	MEMO_FACTS,   /* listings, versions, redirects */
	MEMO_PAGES,   /* the parts of files that parsers read */
	MEMO_LASTING, /* the little that is never forgotten */
};

/* Keys are a word and a name. Without memory, nothing is remembered. */
void memo_put(enum memo memo, const char *word, const char *name, const void *data, size_t len);
/* When it was put (now_ns), or 0 if not at or after `since`. Copies at most `len` bytes. */
uint64_t memo_get(enum memo memo, const char *word, const char *name, uint64_t since, void *data,
		  size_t len);
/* The same, but appends all of it. */
uint64_t memo_read(enum memo memo, const char *word, const char *name, uint64_t since,
		   struct buf *out);

/* For brief work on other state of the whole process. A fork never finds it held. */
pthread_mutex_t *memo_lock(void);
