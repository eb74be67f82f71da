/*
 * One value between F32, F16 and BF16, as bits. The host and the kernels both compile this file. It
 * has no branches, so that loops become vector code.
 */
#pragma once

#include "base/portable.h"

#define F32_SIGN 0x80000000U
#define F32_INF 0x7f800000U
#define F32_QUIET 0x00400000U

PORTABLE uint32_t bits_of(float value)
{
	uint32_t bits;

	memcpy(&bits, &value, sizeof(bits));
	return bits;
}

PORTABLE float float_of(uint32_t bits)
{
	float value;

	memcpy(&value, &bits, sizeof(value));
	return value;
}

PORTABLE uint32_t choose(bool first, uint32_t a, uint32_t b)
{
	return b ^ ((a ^ b) & -(uint32_t)first);
}

PORTABLE uint16_t round_bf16(uint32_t bits)
{
	uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);

	return ((int32_t)(bits & ~F32_SIGN) > (int32_t)F32_INF ? F32_INF | F32_QUIET : rounded) >>
	       16;
}

PORTABLE uint16_t round_f16(uint32_t bits)
{
	int32_t size = (int32_t)(bits & ~F32_SIGN);
	/* The last bit of 0.5 is worth the smallest subnormal, so the addition does the rounding.
	 */
	uint32_t subnormal = bits_of(float_of(size) + 0.5F) - bits_of(0.5F);
	uint32_t normal = ((uint32_t)size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
	uint32_t half = choose(size < (113 << 23), subnormal, normal < 0x7c00 ? normal : 0x7c00);

	half = choose(size > (int32_t)F32_INF, 0x7e00 | ((size >> 13) & 0x3ff), half);
	return half | ((bits & F32_SIGN) >> 16);
}

/* A number without its sign, of a format with `fraction` bits after an exponent with `bias`. */
PORTABLE uint32_t widen_finite(int32_t code, int fraction, int bias)
{
	float smallest = float_of((uint32_t)(128 - bias - fraction) << 23);

	return choose(code < (1 << fraction), bits_of((float)code * smallest),
		      ((uint32_t)code << (23 - fraction)) + ((uint32_t)(127 - bias) << 23));
}

PORTABLE uint32_t widen_f16(uint32_t half)
{
	int32_t size = (int32_t)(half & 0x7fff);
	uint32_t special = F32_INF | (size << 13) | choose(size > 0x7c00, F32_QUIET, 0);

	return choose(size >= 0x7c00, special, widen_finite(size, 10, 15)) | (half >> 15 << 31);
}
