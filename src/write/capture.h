/* Copies one batch of a writer's sources into a tray, as frames, coded where they can be. */
#pragma once

#include "codec/rank.h"
#include "write/pieces.h"
#include "write/staging.h"

/* What a tray must have left. The last page takes the lengths of the frames that a GPU codes. */
#define CAPTURE_ROOM (BATCH_SIZE + IO_ALIGN)
/* The most threads that may capture from GPUs at once. Each has a batch of a scratch. */
#define CAPTURE_SEATS 8
#define CAPTURE_SCRATCH (CAPTURE_SEATS * BATCH_SIZE)

/* One thread's means. Zero is the start of each field after `seat`. */
struct capturer {
	const struct pieces *pieces;
	struct ckptfs_staging *staging;
	unsigned seat;
	struct gpu *gpu;
	struct gpu_queue *queue;
	uint64_t scratch;
};

void capturer_free(struct capturer *capturer);

/*
 * Sets the batch's `frames`, which are zero beforehand. Pieces of a catalog are left as zeros.
 * Whatever the result, no copy is in flight afterwards.
 */
int capture_batch(struct capturer *capturer, size_t batch, struct tray *tray, struct frame *frames,
		  struct ckptfs_error *err);
