/* What a transfer is asked to do, for all the steps that carry it out. */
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
	bool beside_caller;	   /* the program works on meanwhile */
	struct progress *progress; /* adds to its `done`, and obeys its cancelling */
	struct tally *tally;	   /* adds to it, as well as to the engine's */
};

/* The type of transfer_run(), which the steps below it are handed. */
typedef int transfer_fn(const struct transfer *transfer, struct ckptfs_error *err);

/* Moves a worker's counts to the transfer's tally and the engine's. */
void transfer_count(const struct transfer *transfer, struct tally *counts);
