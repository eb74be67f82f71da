#include "analyze/numbers.h"

#include <math.h>
#include <stdio.h>

#include "base/convert.h"
#include "base/simd.h"

#define WIDEN(type, value)                                      \
	do {                                                    \
		size_t grouped = count & ~(SIMD_GROUP - 1);     \
		for (size_t i = 0; i < grouped; i++)            \
			out[i] = ((const type *)data)[i] value; \
		for (size_t i = grouped; i < count; i++)        \
			out[i] = ((const type *)data)[i] value; \
	} while (0)

SIMD_INLINE void widen_loop(enum ckptfs_dtype dtype, const void *restrict data, size_t count,
			    double *restrict out)
{
	switch (dtype) {
	case CKPTFS_BOOL:
		WIDEN(uint8_t, != 0);
		break;
	case CKPTFS_U8:
		WIDEN(uint8_t, );
		break;
	case CKPTFS_I8:
		WIDEN(int8_t, );
		break;
	case CKPTFS_U16:
		WIDEN(uint16_t, );
		break;
	case CKPTFS_I16:
		WIDEN(int16_t, );
		break;
	case CKPTFS_U32:
		WIDEN(uint32_t, );
		break;
	case CKPTFS_I32:
		WIDEN(int32_t, );
		break;
	default:
		WIDEN(float, );
	}
}
SIMD_FUNCTION(widen,
	      (enum ckptfs_dtype dtype, const void *restrict data, size_t count,
	       double *restrict out),
	      (dtype, data, count, out))

void numbers_to_double(enum ckptfs_dtype dtype, const void *data, uint64_t first, size_t count,
		       double *out)
{
	_Alignas(64) float floats[NUMBERS_BLOCK];

	data = (const char *)data + dtype_bytes(dtype, first);
	if (dtypes[dtype].kind == DTYPE_FLOAT && dtype != CKPTFS_F32) {
		convert((struct conversion){ dtype, dtype, CKPTFS_F32, 0 }, floats, data,
			count / dtypes[dtype].cell_values);
		data = floats;
	}
	widen(dtype, data, count, out);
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
		convert((struct conversion){ CKPTFS_C32, CKPTFS_C32, CKPTFS_C64, 0 }, parts,
			floats + i, 1);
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
