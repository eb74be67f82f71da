/*
 * Bytes are addressed in cells: a cell is one value, except for F4 (2 values in 1 byte) and F6
 * (4 in 3), where it is the smallest group along the last dimension that fills whole bytes.
 */
#pragma once

#include <ckptfs/ckptfs.h>
#include <stdbool.h>

#define DTYPE_COUNT (CKPTFS_BC32 + 1)

enum dtype_kind { DTYPE_BOOL, DTYPE_UNSIGNED, DTYPE_SIGNED, DTYPE_FLOAT, DTYPE_COMPLEX };

struct dtype {
	const char *name;	   /* as in safetensors */
	const char *torch_name;	   /* without "torch."; NULL if it has none */
	const char *torch_storage; /* such as "BFloat16Storage"; NULL if it has none */
	const char *numpy_descr;   /* NULL if NumPy lacks it */
	enum dtype_kind kind;
	uint8_t cell_size, cell_values;
};

/* Indexed by enum ckptfs_dtype. */
extern const struct dtype dtypes[DTYPE_COUNT];

/* True of F64, F32, F16 and BF16, which users may cast to one another. */
bool dtype_is_castable(enum ckptfs_dtype dtype);

/* The others have names in the same style, which its readers do not know. */
bool dtype_is_in_safetensors(enum ckptfs_dtype dtype);

/* The bytes that `values` values fill. */
static inline uint64_t dtype_bytes(enum ckptfs_dtype dtype, uint64_t values)
{
	return values / dtypes[dtype].cell_values * dtypes[dtype].cell_size;
}
