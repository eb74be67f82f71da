/*
 * Values of any dtype as numbers, a block at a time. Narrow dtypes go to double, in which even
 * their squares cannot overflow, and are measured by vector code. The others go to long double,
 * which does the same for F64 and holds every 64-bit integer.
 */
#pragma once

#include "base/buf.h"
#include "base/dtype.h"

#define NUMBERS_BLOCK ((size_t)2048)
#define NUMBERS_LANES ((size_t)32) /* sums that advance side by side */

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
