/* Keeps many reads in flight with io_uring. */
#pragma once

#include <liburing.h>

#include "store/span.h"

struct ring {
	enum { RING_UNTRIED, RING_READY, RING_REFUSED } state;
	struct io_uring uring;
};

/*
 * Reads the spans, `depth` at a time, and sets the length of each that arrived whole, or up to
 * `file_size`, to 0. The rest are left to pread, which also finds the reason; so are all of them
 * where io_uring is blocked. Returns how many arrived. Nothing is in flight afterwards.
 */
size_t ring_read(struct ring *ring, unsigned depth, int fd, uint64_t file_size, struct span *spans,
		 size_t count);
void ring_close(struct ring *ring);
