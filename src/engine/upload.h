/*
 * One worker's uploads. It has two lanes, so that it reads one block while the last is on the bus.
 * A copy leaves straight from the block's slot if it can; otherwise it is first gathered or
 * converted into the lane's staging slot.
 */
#pragma once

#include "engine/engine.h"
#include "plan/copy.h"
#include "plan/request.h"

struct lane {
	struct gpu *gpu;
	struct gpu_stream *stream;
	struct slot *block; /* held until its copies have ended */
	bool block_in_flight;
	struct slot *staging;
	uint64_t staged;
	/* Staged bytes that are not yet queued, since the request's next ones may join them. */
	struct gpu_rows open;
	const struct request *open_for;
};

/* Zero, apart from the first three fields, is an idle one. */
struct uploader {
	struct engine *engine;
	struct tally *tally;
	bool brief; /* too little to repay pinning, or a second lane */
	struct lane lanes[2];
	unsigned turn;
};

/* Waits for the older lane and frees its block. Call it before taking the next block. */
int uploader_next(struct uploader *uploader, struct ckptfs_error *err);
/* Hands over the block that the following copies read. */
void uploader_adopt(struct uploader *uploader, struct slot *block);
/* Queues a copy whose `from` is an address in that block. Uses the copy up. */
typedef int upload_fn(struct uploader *uploader, const struct request *request, struct copy *copy,
		      struct ckptfs_error *err);
upload_fn uploader_copy;
/* Always goes through the staging slot, so that the source is free again on return. */
upload_fn uploader_stage;
/* Starts all that is queued. */
int uploader_flush(struct uploader *uploader, struct ckptfs_error *err);
/* Waits for everything, whatever has failed, and gives back slots and streams. */
int uploader_finish(struct uploader *uploader, struct ckptfs_error *err);
