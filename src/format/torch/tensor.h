/* A tensor as torch.save describes it in a pickle. Errors here give only the cause. */
#pragma once

#include "base/convert.h"
#include "parse/pickle.h"

struct torch_storage {
	const char *key;
	enum ckptfs_dtype dtype;
	uint64_t size; /* in bytes */
};

struct torch_tensor {
	struct torch_storage storage;
	enum ckptfs_dtype dtype;
	int ndim;
	int64_t shape[CKPTFS_MAX_DIMS];
	int64_t offset, strides[CKPTFS_MAX_DIMS]; /* in bytes */
	unsigned fixups;
};

/* True also of the kinds of tensor that cannot be read. */
bool torch_is_tensor(const struct pickle *pickle, pickle_ref ref);
/* The name of a tensor's class if it is not a plain one, or else "". */
const char *torch_subclass(const struct pickle *pickle, pickle_ref ref);
/* The arguments, if this function makes the tensor or what a parameter wraps; else 0. */
pickle_ref torch_call_args(const struct pickle *pickle, pickle_ref ref, const char *function);

int torch_tensor_decode(const struct pickle *pickle, pickle_ref ref, struct torch_tensor *tensor,
			struct ckptfs_error *err);
int torch_storage_decode(const struct pickle *pickle, pickle_ref id, struct torch_storage *storage,
			 struct ckptfs_error *err);
/* From a global such as torch.float32. */
int torch_dtype_decode(const struct pickle *pickle, pickle_ref ref, enum ckptfs_dtype *dtype,
		       struct ckptfs_error *err);
/* Sizes or offsets in values, where torch counts F4 in pairs. Returns their number. */
int torch_terms_decode(const struct pickle *pickle, pickle_ref ref, enum ckptfs_dtype dtype,
		       int64_t terms[CKPTFS_MAX_DIMS], struct ckptfs_error *err);
