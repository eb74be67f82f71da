#include "base/dtype.h"

#include "base/util.h"

const struct dtype dtypes[DTYPE_COUNT] = {
	[CKPTFS_BOOL] = { "BOOL", "bool", "BoolStorage", "|b1", DTYPE_BOOL, 1, 1 },
	[CKPTFS_U8] = { "U8", "uint8", "ByteStorage", "|u1", DTYPE_UNSIGNED, 1, 1 },
	[CKPTFS_I8] = { "I8", "int8", "CharStorage", "|i1", DTYPE_SIGNED, 1, 1 },
	[CKPTFS_U16] = { "U16", "uint16", NULL, "<u2", DTYPE_UNSIGNED, 2, 1 },
	[CKPTFS_I16] = { "I16", "int16", "ShortStorage", "<i2", DTYPE_SIGNED, 2, 1 },
	[CKPTFS_U32] = { "U32", "uint32", NULL, "<u4", DTYPE_UNSIGNED, 4, 1 },
	[CKPTFS_I32] = { "I32", "int32", "IntStorage", "<i4", DTYPE_SIGNED, 4, 1 },
	[CKPTFS_U64] = { "U64", "uint64", NULL, "<u8", DTYPE_UNSIGNED, 8, 1 },
	[CKPTFS_I64] = { "I64", "int64", "LongStorage", "<i8", DTYPE_SIGNED, 8, 1 },
	[CKPTFS_F16] = { "F16", "float16", "HalfStorage", "<f2", DTYPE_FLOAT, 2, 1 },
	[CKPTFS_BF16] = { "BF16", "bfloat16", "BFloat16Storage", NULL, DTYPE_FLOAT, 2, 1 },
	[CKPTFS_F32] = { "F32", "float32", "FloatStorage", "<f4", DTYPE_FLOAT, 4, 1 },
	[CKPTFS_F64] = { "F64", "float64", "DoubleStorage", "<f8", DTYPE_FLOAT, 8, 1 },
	[CKPTFS_C32] = { "C32", "complex32", NULL, NULL, DTYPE_COMPLEX, 4, 1 },
	[CKPTFS_C64] = { "C64", "complex64", "ComplexFloatStorage", "<c8", DTYPE_COMPLEX, 8, 1 },
	[CKPTFS_C128] = { "C128", "complex128", "ComplexDoubleStorage", "<c16", DTYPE_COMPLEX, 16,
			  1 },
	[CKPTFS_F8_E4M3] = { "F8_E4M3", "float8_e4m3fn", NULL, NULL, DTYPE_FLOAT, 1, 1 },
	[CKPTFS_F8_E5M2] = { "F8_E5M2", "float8_e5m2", NULL, NULL, DTYPE_FLOAT, 1, 1 },
	[CKPTFS_F8_E4M3FNUZ] = { "F8_E4M3FNUZ", "float8_e4m3fnuz", NULL, NULL, DTYPE_FLOAT, 1, 1 },
	[CKPTFS_F8_E5M2FNUZ] = { "F8_E5M2FNUZ", "float8_e5m2fnuz", NULL, NULL, DTYPE_FLOAT, 1, 1 },
	[CKPTFS_F8_E8M0] = { "F8_E8M0", "float8_e8m0fnu", NULL, NULL, DTYPE_FLOAT, 1, 1 },
	[CKPTFS_F4] = { "F4", "float4_e2m1fn_x2", NULL, NULL, DTYPE_FLOAT, 1, 2 },
	[CKPTFS_F6_E2M3] = { "F6_E2M3", NULL, NULL, NULL, DTYPE_FLOAT, 3, 4 },
	[CKPTFS_F6_E3M2] = { "F6_E3M2", NULL, NULL, NULL, DTYPE_FLOAT, 3, 4 },
	[CKPTFS_F8_E5M3FNU] = { "F8_E5M3FNU", "float8_e5m3fnu", NULL, NULL, DTYPE_FLOAT, 1, 1 },
	[CKPTFS_BC32] = { "BC32", "bcomplex32", NULL, NULL, DTYPE_COMPLEX, 4, 1 },
};

const char *ckptfs_dtype_name(enum ckptfs_dtype dtype)
{
	return (unsigned)dtype < DTYPE_COUNT ? dtypes[dtype].name : NULL;
}

unsigned ckptfs_dtype_bits(enum ckptfs_dtype dtype)
{
	return ckptfs_dtype_name(dtype) ? 8U * dtypes[dtype].cell_size / dtypes[dtype].cell_values :
					  0;
}

enum ckptfs_dtype ckptfs_dtype_parse(const char *name)
{
	static const struct {
		const char *name;
		enum ckptfs_dtype dtype;
	} aliases[] = {
		{ "half", CKPTFS_F16 }, { "float", CKPTFS_F32 }, { "double", CKPTFS_F64 },
		{ "fp16", CKPTFS_F16 }, { "fp32", CKPTFS_F32 },	 { "fp64", CKPTFS_F64 },
	};

	if (!strncasecmp(name, "torch.", strlen("torch.")))
		name += strlen("torch.");
	for (int i = CKPTFS_BOOL; i < DTYPE_COUNT; i++)
		if (!strcasecmp(name, dtypes[i].name) ||
		    (dtypes[i].torch_name && !strcasecmp(name, dtypes[i].torch_name)))
			return (enum ckptfs_dtype)i;
	for (size_t i = 0; i < COUNT_OF(aliases); i++)
		if (!strcasecmp(name, aliases[i].name))
			return aliases[i].dtype;
	return CKPTFS_DTYPE_NONE;
}

bool dtype_is_castable(enum ckptfs_dtype dtype)
{
	return dtype >= CKPTFS_F16 && dtype <= CKPTFS_F64;
}

bool dtype_is_in_safetensors(enum ckptfs_dtype dtype)
{
	return dtypes[dtype].kind == DTYPE_COMPLEX ? dtype == CKPTFS_C64 :
						     dtype != CKPTFS_F8_E5M3FNU;
}
