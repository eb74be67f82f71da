#include "analyze/numbers.h"

#include <math.h>
#include <stdio.h>

#include "base/convert.h"
#include "base/simd.h"

SIMD_KERNEL(widen_bool, uint8_t, double, x != 0)
SIMD_KERNEL(widen_u8, uint8_t, double, x)
SIMD_KERNEL(widen_i8, int8_t, double, x)
SIMD_KERNEL(widen_u16, uint16_t, double, x)
SIMD_KERNEL(widen_i16, int16_t, double, x)
SIMD_KERNEL(widen_u32, uint32_t, double, x)
SIMD_KERNEL(widen_i32, int32_t, double, x)

void numbers_to_double(enum ckptfs_dtype dtype, const void *data, uint64_t first, size_t count,
		       double *out)
{
	static kernel_fn *const integers[] = {
		[CKPTFS_BOOL] = widen_bool, [CKPTFS_U8] = widen_u8,   [CKPTFS_I8] = widen_i8,
		[CKPTFS_U16] = widen_u16,   [CKPTFS_I16] = widen_i16, [CKPTFS_U32] = widen_u32,
		[CKPTFS_I32] = widen_i32,
	};

	data = (const char *)data + dtype_bytes(dtype, first);
	if (dtypes[dtype].kind == DTYPE_FLOAT)
		convert((struct conversion){ dtype, CKPTFS_F32, CKPTFS_F64, 0 }, out, data,
			count / dtypes[dtype].cell_values);
	else
		integers[dtype](out, data, count);
}

static struct number wide_value(enum ckptfs_dtype dtype, const void *data, uint64_t i)
{
	const double *doubles = data;
	const float *floats = data;
	float parts[2];

	switch (dtype) {
	case CKPTFS_U64:
		return (struct number){ ((const uint64_t *)data)[i], 0 };
	case CKPTFS_I64:
		return (struct number){ ((const int64_t *)data)[i], 0 };
	case CKPTFS_F64:
		return (struct number){ doubles[i], 0 };
	case CKPTFS_C128:
		return (struct number){ doubles[2 * i], doubles[2 * i + 1] };
	case CKPTFS_C64:
		return (struct number){ floats[2 * i], floats[2 * i + 1] };
	default:
		convert((struct conversion){ dtype, dtype, CKPTFS_C64, 0 }, parts, floats + i, 1);
		return (struct number){ parts[0], parts[1] };
	}
}

void numbers_to_wide(enum ckptfs_dtype dtype, const void *data, uint64_t first, size_t count,
		     struct number *out)
{
	double doubles[NUMBERS_BLOCK];

	if (!numbers_narrow(dtype)) {
		for (size_t i = 0; i < count; i++)
			out[i] = wide_value(dtype, data, first + i);
		return;
	}
	numbers_to_double(dtype, data, first, count, doubles);
	for (size_t i = 0; i < count; i++)
		out[i] = (struct number){ doubles[i], 0 };
}

struct number_text number_text(long double value, bool integer)
{
	struct number_text out;

	snprintf(out.text, sizeof(out.text), integer ? "%.0Lf" : "%.6Lg",
		 isnan(value) ? NAN : value);
	return out;
}

void number_add_json(struct buf *out, const char *key, long double value, bool integer)
{
	buf_printf(out, ", \"%s\": ", key);
	if (isfinite((double)value))
		buf_printf(out, integer ? "%.0Lf" : "%.17Lg", value);
	else
		buf_puts(out, "null");
}
