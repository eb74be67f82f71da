/* Carries out copies to a GPU with a kernel, which reads frames in pinned memory, coded or not. */
#pragma once

#include "codec/rank.h"
#include "gpu/gpu.h"
#include "gpu/kernels.h"
#include "plan/copy.h"

/* The copies that wait for one launch. Zero is none. */
struct launch {
	unsigned frames, moves;
	struct gpu_delivery delivery;
	/* For frames of only changes: pinned room in which deliveries gather for `update`. */
	struct gpu_delivery *table;
	unsigned gathered, capacity;
};

/* Whether the kernel can carry it out. Needs BY_SOURCE order, and `from` counted from a frame. */
bool kernel_can_copy(const struct copy *copy);

/* Adds a copy whose `from` is an offset in the frame, and launches if need be. Uses the copy up. */
int kernel_copy(struct launch *launch, struct gpu_queue *queue, const struct frame *frame,
		struct copy *copy, struct ckptfs_error *err);
/* Launches what waits. With a table, it also waits for that. */
int kernel_flush(struct launch *launch, struct gpu_queue *queue, struct ckptfs_error *err);
