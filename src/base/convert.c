#include "base/convert.h"

#include <math.h>

#include "base/simd.h"

/* Cells that pass through all steps together, staying in the first-level cache. */
#define PIECE_CELLS ((size_t)512)
#define MAX_CELL_SIZE 16

/* ---- One value. No branches, so that the loops become vector code. ---- */

/* Cuts off, and sets the last bit if anything was lost: a second rounding is then still right. */
SIMD_INLINE uint32_t round_to_odd(double value)
{
	float nearest = (float)value;

	return (bits_of(nearest) - (fabs((double)nearest) > fabs(value))) | (nearest != value);
}

SIMD_INLINE uint32_t widen_e4m3(uint32_t byte)
{
	int32_t size = (int32_t)(byte & 0x7f);

	return choose(size == 0x7f, 0x7ff00000, widen_finite(size, 3, 7)) | (byte >> 7 << 31);
}

/* These formats have no negative zero: its code is their only NaN. */
SIMD_INLINE uint32_t widen_fnuz(uint32_t byte, int fraction, int bias)
{
	return choose(byte == 0x80, F32_INF | F32_QUIET,
		      widen_finite((int32_t)(byte & 0x7f), fraction, bias) | (byte >> 7 << 31));
}

SIMD_INLINE uint32_t widen_e8m0(uint32_t byte)
{
	return byte << 23 | choose(byte == 0 || byte == 0xff, F32_QUIET, 0);
}

SIMD_INLINE uint32_t widen_e5m3fnu(uint32_t byte)
{
	return choose(byte == 0xff, F32_INF | F32_QUIET, widen_finite((int32_t)byte, 3, 15));
}

SIMD_INLINE uint64_t widen_e2m1(uint32_t nibble)
{
	return widen_finite((int32_t)(nibble & 7), 1, 1) | (nibble >> 3 << 31);
}

/* ---- Many values ---- */

SIMD_KERNEL(f32_to_bf16, uint32_t, uint16_t, round_bf16(x))
SIMD_KERNEL(f32_to_f16, uint32_t, uint16_t, round_f16(x))
SIMD_KERNEL(f32_to_f64, float, double, x)
SIMD_KERNEL(f64_to_f32, double, float, (float)x)
SIMD_KERNEL(f64_to_odd_f32, double, uint32_t, round_to_odd(x))
SIMD_KERNEL(bf16_to_f32, uint16_t, uint32_t, (uint32_t)x << 16)
SIMD_KERNEL(f16_to_f32, uint16_t, uint32_t, widen_f16(x))
SIMD_KERNEL(e4m3_to_f32, uint8_t, uint32_t, widen_e4m3(x))
SIMD_KERNEL(e5m2_to_f32, uint8_t, uint32_t, widen_f16((uint32_t)x << 8))
SIMD_KERNEL(e4m3fnuz_to_f32, uint8_t, uint32_t, widen_fnuz(x, 3, 8))
SIMD_KERNEL(e5m2fnuz_to_f32, uint8_t, uint32_t, widen_fnuz(x, 2, 16))
SIMD_KERNEL(e8m0_to_f32, uint8_t, uint32_t, widen_e8m0(x))
SIMD_KERNEL(e5m3fnu_to_f32, uint8_t, uint32_t, widen_e5m3fnu(x))
SIMD_KERNEL(f4_to_f32, uint8_t, uint64_t, widen_e2m1(x & 15) | widen_e2m1(x >> 4) << 32)
SIMD_KERNEL(swap16, uint16_t, uint16_t, __builtin_bswap16(x))
SIMD_KERNEL(swap32, uint32_t, uint32_t, __builtin_bswap32(x))
SIMD_KERNEL(swap64, uint64_t, uint64_t, __builtin_bswap64(x))

/* Every cast passes through F32. */
static kernel_fn *const to_f32[DTYPE_COUNT] = {
	[CKPTFS_F16] = f16_to_f32,
	[CKPTFS_BF16] = bf16_to_f32,
	[CKPTFS_F64] = f64_to_f32,
	[CKPTFS_F8_E4M3] = e4m3_to_f32,
	[CKPTFS_F8_E5M2] = e5m2_to_f32,
	[CKPTFS_F8_E4M3FNUZ] = e4m3fnuz_to_f32,
	[CKPTFS_F8_E5M2FNUZ] = e5m2fnuz_to_f32,
	[CKPTFS_F8_E8M0] = e8m0_to_f32,
	[CKPTFS_F8_E5M3FNU] = e5m3fnu_to_f32,
	[CKPTFS_F4] = f4_to_f32,
};

/* For each of a number's two parts. */
static kernel_fn *const to_c64[DTYPE_COUNT] = {
	[CKPTFS_C32] = f16_to_f32,
	[CKPTFS_BC32] = bf16_to_f32,
};

static kernel_fn *const from_f32[DTYPE_COUNT] = {
	[CKPTFS_F16] = f32_to_f16,
	[CKPTFS_BF16] = f32_to_bf16,
	[CKPTFS_F64] = f32_to_f64,
};

/* ---- Steps ---- */

struct step {
	kernel_fn *run;
	size_t items; /* per cell */
};

struct steps {
	struct step list[7]; /* three fix-ups, and two casts of two steps each */
	size_t count;
};

static void add_step(struct steps *steps, kernel_fn *run, size_t items)
{
	if (run)
		steps->list[steps->count++] = (struct step){ run, items };
}

SIMD_KERNEL(negate8, uint8_t, uint8_t, -x)
SIMD_KERNEL(negate16, uint16_t, uint16_t, -x)
SIMD_KERNEL(negate32, uint32_t, uint32_t, -x)
SIMD_KERNEL(negate64, uint64_t, uint64_t, -x)
SIMD_KERNEL(flip8, uint8_t, uint8_t, x ^ 0x80)
SIMD_KERNEL(flip16, uint16_t, uint16_t, x ^ 0x8000)
SIMD_KERNEL(flip32, uint32_t, uint32_t, x ^ F32_SIGN)
SIMD_KERNEL(flip64, uint64_t, uint64_t, x ^ (uint64_t)F32_SIGN << 32)

static void conjugate128(void *restrict to, const void *restrict from, size_t count)
{
	memcpy(to, from, count * 16);
	for (size_t i = 0; i < count; i++)
		((uint8_t *)to)[i * 16 + 15] ^= 0x80;
}

static void add_fixups(struct steps *steps, enum ckptfs_dtype dtype, unsigned fixups)
{
	/* By the size of what they work on. Flipping a whole complex cell conjugates it. */
	static kernel_fn *const swap[MAX_CELL_SIZE + 1] = {
		[2] = swap16, [4] = swap32, [8] = swap64
	};
	static kernel_fn *const negate[MAX_CELL_SIZE + 1] = {
		[1] = negate8, [2] = negate16, [4] = negate32, [8] = negate64
	};
	static kernel_fn *const flip[MAX_CELL_SIZE + 1] = {
		[1] = flip8, [2] = flip16, [4] = flip32, [8] = flip64, [16] = conjugate128
	};
	enum dtype_kind kind = dtypes[dtype].kind;
	size_t parts = kind == DTYPE_COMPLEX ? 2 : 1;
	size_t size = dtypes[dtype].cell_size / parts;

	if (fixups & FIXUP_BIG_ENDIAN)
		add_step(steps, swap[size], parts);
	if (fixups & FIXUP_NEGATE)
		add_step(steps, kind >= DTYPE_FLOAT ? flip[size] : negate[size], parts);
	if (fixups & FIXUP_CONJUGATE && kind == DTYPE_COMPLEX)
		add_step(steps, flip[2 * size], 1);
}

static void add_cast(struct steps *steps, enum ckptfs_dtype from, enum ckptfs_dtype to,
		     size_t values)
{
	if (from == to)
		return;
	if (to == CKPTFS_C64) {
		add_step(steps, to_c64[from], 2);
		return;
	}
	add_step(steps, from == CKPTFS_F64 && to != CKPTFS_F32 ? f64_to_odd_f32 : to_f32[from], 1);
	add_step(steps, from_f32[to], values);
}

bool convert_supported(enum ckptfs_dtype from, enum ckptfs_dtype to)
{
	if (!from || !to || (unsigned)from >= DTYPE_COUNT || (unsigned)to >= DTYPE_COUNT)
		return false;
	return from == to || (dtype_is_castable(from) && dtype_is_castable(to)) ||
	       (to == CKPTFS_F32 && to_f32[from]) || (to == CKPTFS_C64 && to_c64[from]);
}

static void run_steps(const struct steps *steps, void *to, const void *from, size_t cells)
{
	_Alignas(64) uint8_t between[2][PIECE_CELLS * MAX_CELL_SIZE];

	for (size_t i = 0; i < steps->count; i++) {
		void *out = i + 1 == steps->count ? to : between[i % 2];

		steps->list[i].run(out, from, cells * steps->list[i].items);
		from = out;
	}
}

/* ---- Overflow ---- */

static _Thread_local bool *watcher;

void convert_watch(bool *overflowed)
{
	watcher = overflowed;
}

/* Defines a function that sets `*found` if any of the values is infinite. */
#define FIND_INFINITY(name, type, infinity)                                         \
	SIMD_INLINE type name##_one(const char *values, size_t i)                   \
	{                                                                           \
		type x;                                                             \
		memcpy(&x, values + i * sizeof(x), sizeof(x));                      \
		return (type)(x << 1) == (type)((infinity) << 1);                   \
	}                                                                           \
	SIMD_INLINE void name##_loop(const char *values, size_t count, bool *found) \
	{                                                                           \
		size_t grouped = count & ~(SIMD_GROUP - 1);                         \
		type any = 0;                                                       \
		for (size_t i = 0; i < grouped; i++)                                \
			any |= name##_one(values, i);                               \
		for (size_t i = grouped; i < count; i++)                            \
			any |= name##_one(values, i);                               \
		*found = any;                                                       \
	}                                                                           \
	SIMD_FUNCTION(name, (const char *values, size_t count, bool *found), (values, count, found))

FIND_INFINITY(find_f16_infinity, uint16_t, 0x7c00)
FIND_INFINITY(find_bf16_infinity, uint16_t, F32_INF >> 16)
FIND_INFINITY(find_f32_infinity, uint32_t, F32_INF)

static void (*const find_infinity[DTYPE_COUNT])(const char *, size_t, bool *) = {
	[CKPTFS_F16] = find_f16_infinity,
	[CKPTFS_BF16] = find_bf16_infinity,
	[CKPTFS_F32] = find_f32_infinity,
};

static size_t count_infinities(enum ckptfs_dtype dtype, unsigned fixups, const void *values,
			       size_t count)
{
	struct steps steps = { .count = 0 };
	double wide[PIECE_CELLS];
	size_t found = 0;

	add_fixups(&steps, dtype, fixups);
	add_cast(&steps, dtype, CKPTFS_F64, 1);
	if (steps.count)
		run_steps(&steps, wide, values, count);
	else
		memcpy(wide, values, count * sizeof(*wide));
	for (size_t i = 0; i < count; i++)
		found += isinf(wide[i]) != 0;
	return found;
}

/* Of a piece that was just converted. Infinities are rare, so only they send it back to the source.
 */
static bool has_overflowed(struct conversion how, const void *to, const void *from, size_t cells)
{
	bool found;

	find_infinity[how.wanted](to, cells, &found);
	return found && count_infinities(how.wanted, 0, to, cells) >
				count_infinities(how.stored, how.fixups, from, cells);
}

void convert(struct conversion how, void *to, const void *from, size_t cells)
{
	size_t from_size = dtypes[how.stored].cell_size;
	size_t to_size = dtype_bytes(how.wanted, dtypes[how.stored].cell_values);
	struct steps steps;
	DEFAULT_FLOAT_MODE;

	steps.count = 0;
	if (how.fixups)
		add_fixups(&steps, how.stored, how.fixups);
	add_cast(&steps, how.stored, how.shown, 1);
	add_cast(&steps, how.shown, how.wanted, dtypes[how.stored].cell_values);
	if (!steps.count) {
		memcpy(to, from, cells * from_size);
		return;
	}

	bool *overflowed =
		dtype_is_castable(how.stored) && find_infinity[how.wanted] ? watcher : NULL;
	size_t piece = steps.count == 1 && !overflowed ? cells : PIECE_CELLS;

	for (size_t done = 0; done < cells; done += piece) {
		void *out = (char *)to + done * to_size;
		const void *in = (const char *)from + done * from_size;

		run_steps(&steps, out, in, MIN(piece, cells - done));
		if (overflowed && has_overflowed(how, out, in, MIN(piece, cells - done)))
			*overflowed = true;
	}
}
