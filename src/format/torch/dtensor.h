/* A pickled DTensor: one rank's part of a tensor, with the mesh and placements that say which. */
#pragma once

#include "format/torch/tensor.h"

struct dtensor {
	int64_t shape[CKPTFS_MAX_DIMS]; /* of the whole */
	int64_t start[CKPTFS_MAX_DIMS], size[CKPTFS_MAX_DIMS];
};

bool torch_is_dtensor(const struct pickle *pickle, pickle_ref ref);

/* `local` is the part's own tensor, with the whole's number of dimensions. Gives only the cause. */
int dtensor_decode(const struct pickle *pickle, pickle_ref ref, struct dtensor *dtensor,
		   struct torch_tensor *local, struct ckptfs_error *err);
