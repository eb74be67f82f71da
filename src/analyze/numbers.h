/*
 * Values of any dtype as numbers, a block at a time. Narrow dtypes go to double, in which even
 * their squares cannot overflow, and are measured by vector code. The others go to long double,
 * which does the same for F64 and holds every 64-bit integer.
 */
#pragma once

#include "base/buf.h"
#include "base/dtype.h"
#include "base/simd.h"

#define NUMBERS_BLOCK ((size_t)2048)
#define NUMBERS_STRETCH (8 * NUMBERS_BLOCK) /* measured in place at once */
#define NUMBERS_LANES ((size_t)32)	    /* sums that advance side by side */

struct number {
	long double real, imag;
};

/* False of F6, whose files do not say in which order the bits lie. */
static inline bool numbers_known(enum ckptfs_dtype dtype)
{
	return dtype != CKPTFS_F6_E2M3 && dtype != CKPTFS_F6_E3M2;
}

static inline bool numbers_narrow(enum ckptfs_dtype dtype)
{
	return dtypes[dtype].kind != DTYPE_COMPLEX && dtypes[dtype].cell_size < 8;
}

/*
 * The commonest dtypes are measured in place, as 32-bit words that each hold one F32 or two BF16.
 * This is the number of words that `count` values fill, or 0 if they cannot be taken so.
 */
static inline size_t numbers_words(enum ckptfs_dtype dtype, size_t count)
{
	if ((dtype != CKPTFS_BF16 && dtype != CKPTFS_F32) || count % (2 * NUMBERS_LANES))
		return 0;
	return dtype == CKPTFS_BF16 ? count / 2 : count;
}

SIMD_INLINE float first_of_word(uint32_t word, bool bf16)
{
	return float_of(bf16 ? word << 16 : word);
}

SIMD_INLINE float second_of_word(uint32_t word)
{
	return float_of(word & 0xffff0000);
}

/* Both take at most NUMBERS_BLOCK values of aligned `data`, from value `first` on. */
void numbers_to_double(enum ckptfs_dtype dtype, const void *data, uint64_t first, size_t count,
		       double *out);
void numbers_to_wide(enum ckptfs_dtype dtype, const void *data, uint64_t first, size_t count,
		     struct number *out);

/* For people: six digits, or all of an integer's. Use as number_text(x, false).text. */
struct number_text {
	char text[32];
} number_text(long double value, bool integer);
/* `, "key": value`, with all digits; null for NaN and Inf, which JSON lacks. */
void number_add_json(struct buf *out, const char *key, long double value, bool integer);
