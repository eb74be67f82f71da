/* Carries out a copy to or on a GPU as rows with a pitch, which needs no kernel. */
#pragma once

#include "gpu/gpu.h"
#include "plan/copy.h"

/* Whether the copy engine can take it at full speed. Needs BY_DESTINATION order. */
bool dma_is_efficient(const struct copy *copy);

/* Queues a copy that converts nothing and whose source cells are all apart. Uses the copy up. */
int dma_copy(struct gpu_queue *queue, enum gpu_direction direction, struct copy *copy,
	     struct ckptfs_error *err);
