/* Turns stored values into wanted ones: every cast, widening and fix-up happens here. */
#pragma once

#include "base/dtype.h"

/* How stored bytes differ from the values that they stand for. */
enum fixup {
	FIXUP_BIG_ENDIAN = 1,
	FIXUP_NEGATE = 2,
	FIXUP_CONJUGATE = 4,
};

/* The fix-ups, then `stored` to `shown` (the dtype option), then `shown` to `wanted`. */
struct conversion {
	uint8_t stored, shown, wanted; /* enum ckptfs_dtype */
	uint8_t fixups;		       /* a set of enum fixup */
};

static inline bool conversion_is_copy(struct conversion how)
{
	return how.stored == how.shown && how.shown == how.wanted && !how.fixups;
}

/*
 * True for equal dtypes, for casts among F64, F32, F16 and BF16, which round as PyTorch does, and
 * for exact widenings: F8 and F4 to F32, C32 and BC32 to C64.
 */
bool convert_supported(enum ckptfs_dtype from, enum ckptfs_dtype to);

/* Converts `cells` cells of the stored dtype. Neither pointer needs alignment; no overlap. */
void convert(struct conversion how, void *to, const void *from, size_t cells);

/* Until it is given NULL, this thread's casts set the flag when a finite value becomes infinite. */
void convert_watch(bool *overflowed);
