/*
 * Older releases of torch saved the tensors of an XLA device as NumPy arrays. Their bytes lie in
 * the pickle, spelled as text, so the catalog keeps them in memory.
 */
#pragma once

#include "catalog/build.h"
#include "format/torch/tensor.h"

struct torch_array {
	pickle_ref ref;
	enum ckptfs_dtype dtype, held; /* NumPy has no BF16, so such a tensor is held as F32 */
	int ndim;
	int64_t shape[CKPTFS_MAX_DIMS];
	const void *data;
	uint64_t size;
	bool is_fortran, is_big_endian;
};

/* 1 if the tensor is such an array, 0 if not. Errors give only the cause. */
int torch_array_decode(const struct pickle *pickle, pickle_ref ref, struct torch_array *array,
		       struct ckptfs_error *err);
/* Gives a tensor of the array's dtype and shape its one chunk. */
int torch_array_place(struct catalog *catalog, const struct file *file,
		      const struct torch_array *array, struct tensor *tensor,
		      struct ckptfs_error *err);
