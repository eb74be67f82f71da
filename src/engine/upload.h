/*
 * One worker's uploads. It has two lanes, so that it fills one while the other is on the bus. A
 * copy leaves straight from a block's slot, by DMA or through a kernel, or is first read, gathered
 * or converted into the lane's half of the staging slot. So little staging memory stays in the
 * processor's shared cache.
 */
#pragma once

#include "engine/engine.h"
#include "plan/copy.h"
#include "plan/request.h"
#include "sink/kernel.h"

#define LANE_SIZE (SLOT_SIZE / 2)

struct lane {
	struct gpu *gpu;
	struct gpu_queue *queue;
	struct slot *block; /* held until its copies have ended */
	uint64_t staged;
	/* Staged bytes that are not yet queued, since the request's next ones may join them. */
	struct gpu_rows open;
	const struct request *open_for;
	struct launch launch;
};

/* Zero, apart from the fields before `lanes`, is an idle one. */
struct uploader {
	struct engine *engine;
	struct tally *tally;
	bool has_many_pieces; /* enough to repay loading the kernels for the small ones */
	bool brief;	      /* too little to repay pinning, or a second lane */
	bool one_lane;	      /* a second would idle, or cost more than it gains */
	struct lane lanes[2];
	unsigned turn;
	struct slot *staging;
	struct slot *block; /* adopted, until the next flush */
	bool block_in_flight;
};

/* Moves to the older lane, once its copies have ended. Call it before taking a block. */
int uploader_next(struct uploader *uploader, struct ckptfs_error *err);
/* Hands over the block that the following copies read. */
void uploader_adopt(struct uploader *uploader, struct slot *block);
/* Queues a copy whose `from` is an address in that block. Uses the copy up. */
typedef int upload_fn(struct uploader *uploader, const struct request *request, struct copy *copy,
		      struct ckptfs_error *err);
upload_fn uploader_copy;
/* Always goes through the staging slot, so that the source is free again on return. */
upload_fn uploader_stage;
/* Likewise from any source: `fill` carries out parts of the copy that are aimed at host memory. */
int uploader_fill(struct uploader *uploader, const struct request *request, struct copy *copy,
		  int (*fill)(void *arg, struct copy *part), void *arg, struct ckptfs_error *err);
/* Moves to the older lane, and gives its LANE_SIZE bytes. 1 if they are pinned, else 0. */
int uploader_take_lane(struct uploader *uploader, struct gpu *gpu, uint8_t **room,
		       struct ckptfs_error *err);
/* Queues a copy from a pinned frame in that room or the adopted block, if kernel_can_copy(). */
int uploader_decode(struct uploader *uploader, const struct request *request,
		    const struct frame *frame, struct copy *copy, struct ckptfs_error *err);
/* Whether uploader_copy() could send it straight from a slot. Needs BY_SOURCE order. */
bool uploader_leaves_untouched(const struct uploader *uploader, const struct request *request,
			       const struct copy *copy);
/* Pins the adopted block; false if it stays unpinned. */
bool uploader_pin_block(struct uploader *uploader, struct gpu *gpu);
/* Starts all that is queued, and ends the use of the adopted block. */
int uploader_flush(struct uploader *uploader, struct ckptfs_error *err);
/* Waits for everything, whatever has failed, and gives back slots and queues. */
int uploader_finish(struct uploader *uploader, struct ckptfs_error *err);
