/* Reads a view with read-ahead, for FUSE read, `ckptfs cat` and `ckptfs export`. */
#pragma once

#include <sys/uio.h>

#include "view/view.h"

struct view_stream;

/*
 * Costs next to nothing until it is read. The view must outlive it. `keep` applies to what is read
 * on demand, not ahead.
 */
int view_stream_new(const struct view *view, struct engine *engine, enum keep keep,
		    struct view_stream **out, struct ckptfs_error *err);
void view_stream_free(struct view_stream *stream);
DEFINE_CLEANUP(struct view_stream, view_stream_free)

/*
 * Lends the bytes of a range, cut at the view's end, to one call of `use`, and returns its result.
 * `length` is at most SLOT_SIZE. Threads may read at once and out of order.
 */
int view_stream_read(struct view_stream *stream, uint64_t offset, uint64_t length,
		     int (*use)(void *arg, const struct iovec *parts, int count), void *arg,
		     struct ckptfs_error *err);

/*
 * Gives back what was read ahead, if none of it was used since `idle_since` (now_ns) and none is
 * still on its way. It never waits for storage.
 */
void view_stream_rest(struct view_stream *stream, uint64_t idle_since);
