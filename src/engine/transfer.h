/* A transfer takes requests down the whole road: locate, plan, read, decode, convert, copy. */
#pragma once

#include "engine/engine.h"
#include "plan/request.h"

/* Zero is the default of each field after `count`. */
struct transfer {
	struct engine *engine;
	const struct catalog *catalog;
	const struct request *requests;
	size_t count;
	unsigned width; /* at most this many threads, the caller's included, and no spare ones */
	/*
	 * KEEP_CACHED keeps the blocks that the page cache does not have, if the engine has a
	 * cache. KEEP_HELD keeps every block, or fails with -ENOSPC.
	 */
	enum keep keep;
	bool discard;		   /* read and check, but write nothing: addresses are ignored */
	bool prefetch;		   /* with `discard`: read only what the cache would keep */
	struct progress *progress; /* adds to its `done`, and obeys its cancelling */
	struct tally *tally;	   /* adds to it, as well as to the engine's */
};

/*
 * Blocks until every byte has arrived. Requests, layouts and coverage are checked before the first
 * copy, and each file after it was read. Whatever the result, no copy is in flight afterwards.
 */
int transfer_run(const struct transfer *transfer, struct ckptfs_error *err);

/*
 * The daemon's transfer into other processes' GPU memory: request i goes to buffers[i], and its
 * `address` and `gpu` are ignored. Trusts neither. -ENODEV if the caller must upload for itself.
 * With `release`, lets go of the GPUs before returning, even when there are no requests.
 */
int transfer_run_imported(const struct transfer *transfer, const struct ckptfs_ioc_buffer *buffers,
			  bool release, struct ckptfs_error *err);

/* Moves a worker's counts to the transfer's tally and the engine's. */
void transfer_count(const struct transfer *transfer, struct tally *counts);
