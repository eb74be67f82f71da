#include "analyze/distance.h"

#include <math.h>

#include "analyze/numbers.h"
#include "base/simd.h"

void distance_join(struct distance *total, const struct distance *part)
{
	total->mismatches += part->mismatches;
	total->unmeasured += part->unmeasured;
	total->skipped += part->skipped;
	total->max_abs = MAX(total->max_abs, part->max_abs);
	total->squares += part->squares;
	total->reference += part->reference;
}

long double distance_relative(const struct distance *distance)
{
	return distance->squares ? sqrtl(distance->squares / distance->reference) : 0;
}

static void count_unmeasured(struct distance *distance, uint64_t count)
{
	distance->mismatches += count;
	distance->unmeasured += count;
}

#define SAME_NUMBER(a, b) ((a) == (b) || (isnan(a) && isnan(b)))

/* ---- Narrow dtypes ---- */

struct distance_lanes {
	double max_abs[NUMBERS_LANES], squares[NUMBERS_LANES], reference[NUMBERS_LANES];
	int32_t mismatches[NUMBERS_LANES];
};

SIMD_INLINE void add_gap(struct distance_lanes *lanes, size_t lane, double a, double b)
{
	lanes->max_abs[lane] = MAX(lanes->max_abs[lane], fabs(a - b));
	lanes->squares[lane] += (a - b) * (a - b);
	lanes->reference[lane] += b * b;
}

SIMD_INLINE bool too_far(double a, double b, struct tolerance tolerance)
{
	return fabs(a - b) > tolerance.absolute + tolerance.relative * fabs(b);
}

/* The squares are not finite if any value was not. */
SIMD_INLINE struct distance join_lanes(struct distance_lanes *lanes)
{
	for (size_t lane = 1; lane < NUMBERS_LANES; lane++) {
		lanes->max_abs[0] = MAX(lanes->max_abs[0], lanes->max_abs[lane]);
		lanes->squares[0] += lanes->squares[lane];
		lanes->reference[0] += lanes->reference[lane];
		lanes->mismatches[0] += lanes->mismatches[lane];
	}
	return (struct distance){ lanes->mismatches[0], .max_abs = lanes->max_abs[0],
				  .squares = lanes->squares[0], .reference = lanes->reference[0] };
}

/* Takes a multiple of NUMBERS_LANES values. */
SIMD_INLINE void narrow_distance_loop(const double *a, const double *b, size_t count,
				      struct tolerance tolerance, struct distance *out)
{
	struct distance_lanes lanes = { 0 };

	for (size_t i = 0; i < count; i += NUMBERS_LANES)
		SIMD_UNROLL
	for (size_t lane = 0; lane < NUMBERS_LANES; lane++) {
		add_gap(&lanes, lane, a[i + lane], b[i + lane]);
		lanes.mismatches[lane] += too_far(a[i + lane], b[i + lane], tolerance);
	}
	*out = join_lanes(&lanes);
}
SIMD_FUNCTION(narrow_distance,
	      (const double *a, const double *b, size_t count, struct tolerance tolerance,
	       struct distance *out),
	      (a, b, count, tolerance, out))

static void compare_narrow(const struct pairs *pairs, uint64_t first, size_t count,
			   struct distance *total)
{
	_Alignas(64) double a[NUMBERS_BLOCK], b[NUMBERS_BLOCK];
	size_t padded = round_up(count, NUMBERS_LANES);
	struct distance block;

	numbers_to_double(pairs->dtypes[0], pairs->data[0], first, count, a);
	numbers_to_double(pairs->dtypes[1], pairs->data[1], first, count, b);
	for (size_t i = count; i < padded; i++)
		a[i] = b[i] = 0;
	narrow_distance(a, b, padded, pairs->tolerance, &block);
	if (!isfinite(block.squares)) {
		for (size_t i = 0; i < count; i++)
			if (!isfinite(a[i] - b[i])) {
				count_unmeasured(total, !SAME_NUMBER(a[i], b[i]));
				a[i] = b[i] = 0;
			}
		narrow_distance(a, b, padded, pairs->tolerance, &block);
	}
	distance_join(total, &block);
}

/* ---- BF16 and F32, in place ---- */

SIMD_INLINE void add_pair(struct distance_lanes *lanes, size_t lane, float a, float b,
			  bool tolerant, struct tolerance tolerance)
{
	add_gap(lanes, lane, a, b);
	lanes->mismatches[lane] += tolerant ? too_far(a, b, tolerance) : a != b;
}

SIMD_INLINE struct distance add_words(const uint32_t *a, const uint32_t *b, size_t count, bool bf16,
				      bool tolerant, struct tolerance tolerance)
{
	struct distance_lanes lanes = { 0 };

	for (size_t i = 0; i < count; i += NUMBERS_LANES)
		SIMD_UNROLL
	for (size_t lane = 0; lane < NUMBERS_LANES; lane++) {
		add_pair(&lanes, lane, first_of_word(a[i + lane], bf16),
			 first_of_word(b[i + lane], bf16), tolerant, tolerance);
		if (bf16)
			add_pair(&lanes, lane, second_of_word(a[i + lane]),
				 second_of_word(b[i + lane]), tolerant, tolerance);
	}
	return join_lanes(&lanes);
}

/* Constant arguments give each case code of its own. */
SIMD_INLINE void word_distance_loop(const uint32_t *a, const uint32_t *b, size_t count, bool bf16,
				    struct tolerance tolerance, struct distance *out)
{
	if (tolerance.absolute || tolerance.relative)
		*out = bf16 ? add_words(a, b, count, true, true, tolerance) :
			      add_words(a, b, count, false, true, tolerance);
	else
		*out = bf16 ? add_words(a, b, count, true, false, tolerance) :
			      add_words(a, b, count, false, false, tolerance);
}
SIMD_FUNCTION(word_distance,
	      (const uint32_t *a, const uint32_t *b, size_t count, bool bf16,
	       struct tolerance tolerance, struct distance *out),
	      (a, b, count, bf16, tolerance, out))

/* False if the values have to be widened first, or are not all finite. */
static bool compare_in_place(const struct pairs *pairs, uint64_t first, size_t count,
			     struct distance *total)
{
	enum ckptfs_dtype dtype = pairs->dtypes[0];
	size_t skip = numbers_words(dtype, first), words = numbers_words(dtype, count);
	struct distance stretch;

	if (!words || dtype != pairs->dtypes[1])
		return false;
	word_distance((const uint32_t *)pairs->data[0] + skip,
		      (const uint32_t *)pairs->data[1] + skip, words, dtype == CKPTFS_BF16,
		      pairs->tolerance, &stretch);
	if (!isfinite(stretch.squares))
		return false;
	distance_join(total, &stretch);
	return true;
}

/* ---- Wide dtypes ---- */

static void compare_wide(const struct pairs *pairs, uint64_t first, size_t count,
			 struct distance *total)
{
	struct number a[NUMBERS_BLOCK], b[NUMBERS_BLOCK];
	struct distance block = { 0 };

	numbers_to_wide(pairs->dtypes[0], pairs->data[0], first, count, a);
	numbers_to_wide(pairs->dtypes[1], pairs->data[1], first, count, b);
	for (size_t i = 0; i < count; i++) {
		long double real = a[i].real - b[i].real, imag = a[i].imag - b[i].imag;
		long double square = real * real + imag * imag;
		long double reference = b[i].real * b[i].real + b[i].imag * b[i].imag;

		if (!isfinite(square)) {
			count_unmeasured(&block, !SAME_NUMBER(a[i].real, b[i].real) ||
							 !SAME_NUMBER(a[i].imag, b[i].imag));
			continue;
		}
		block.reference += reference;
		if (square == 0)
			continue;

		long double gap = imag ? sqrtl(square) : fabsl(real);
		long double size = b[i].imag ? sqrtl(reference) : fabsl(b[i].real);

		block.max_abs = MAX(block.max_abs, gap);
		block.squares += square;
		block.mismatches +=
			gap > pairs->tolerance.absolute + pairs->tolerance.relative * size;
	}
	distance_join(total, &block);
}

/* ---- Any dtypes ---- */

/* Without the values, a cell whose bytes differ counts as one mismatch. */
static void compare_cells(enum ckptfs_dtype dtype, const char *a, const char *b, uint64_t count,
			  struct distance *total)
{
	size_t size = dtypes[dtype].cell_size;

	for (uint64_t at = 0; at < dtype_bytes(dtype, count); at += size)
		count_unmeasured(total, memcmp(a + at, b + at, size) != 0);
}

void distance_add(struct distance *total, const struct pairs *pairs)
{
	bool narrow = numbers_narrow(pairs->dtypes[0]) && numbers_narrow(pairs->dtypes[1]);

	if (!numbers_known(pairs->dtypes[0])) {
		compare_cells(pairs->dtypes[0], pairs->data[0], pairs->data[1], pairs->count,
			      total);
		return;
	}
	for (uint64_t first = 0; first < pairs->count; first += NUMBERS_STRETCH) {
		uint64_t end = MIN(first + NUMBERS_STRETCH, pairs->count);

		if (compare_in_place(pairs, first, end - first, total))
			continue;
		for (uint64_t at = first; at < end; at += NUMBERS_BLOCK)
			(narrow ? compare_narrow :
				  compare_wide)(pairs, at, MIN(NUMBERS_BLOCK, end - at), total);
	}
}
