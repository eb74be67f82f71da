#include "analyze/census.h"

#include <math.h>

#include "analyze/numbers.h"
#include "base/simd.h"

/*
 * Each block's squares are taken about its own mean, and blocks are joined by Chan's formula, so
 * neither a large mean nor a large count costs digits.
 */
static void moments_join(struct moments *total, const struct moments *part)
{
	if (!total->count || !part->count) {
		*total = total->count ? *total : *part;
		return;
	}

	long double distance = part->mean - total->mean;
	long double share = (long double)part->count / (long double)(total->count + part->count);

	total->squares += part->squares + distance * distance * share * (long double)total->count;
	total->mean += distance * share;
	total->min = MIN(total->min, part->min);
	total->max = MAX(total->max, part->max);
	total->count += part->count;
	total->zeros += part->zeros;
}

void census_join(struct census *total, const struct census *part)
{
	moments_join(&total->finite, &part->finite);
	total->nans += part->nans;
	total->infs += part->infs;
}

/* ---- Narrow dtypes ---- */

struct range_lanes {
	double sum[NUMBERS_LANES], min[NUMBERS_LANES], max[NUMBERS_LANES];
	int64_t zeros[NUMBERS_LANES];
};

SIMD_INLINE void add_to_range(struct range_lanes *lanes, size_t lane, double value)
{
	lanes->sum[lane] += value;
	lanes->min[lane] = MIN(lanes->min[lane], value);
	lanes->max[lane] = MAX(lanes->max[lane], value);
	lanes->zeros[lane] += value == 0;
}

/* `count` is at least 1. The mean is not finite if any value is not. */
SIMD_INLINE void narrow_moments_loop(const double *values, size_t count, struct moments *out)
{
	size_t grouped = round_down(count, NUMBERS_LANES);
	double squares[NUMBERS_LANES] = { 0 }, mean;
	struct range_lanes lanes;

	for (size_t lane = 0; lane < NUMBERS_LANES; lane++) {
		lanes.min[lane] = lanes.max[lane] = values[0];
		lanes.sum[lane] = 0;
		lanes.zeros[lane] = 0;
	}
	for (size_t i = 0; i < grouped; i += NUMBERS_LANES)
		SIMD_UNROLL
	for (size_t lane = 0; lane < NUMBERS_LANES; lane++)
		add_to_range(&lanes, lane, values[i + lane]);
	for (size_t i = grouped; i < count; i++)
		add_to_range(&lanes, i - grouped, values[i]);
	for (size_t lane = 1; lane < NUMBERS_LANES; lane++) {
		lanes.sum[0] += lanes.sum[lane];
		lanes.min[0] = MIN(lanes.min[0], lanes.min[lane]);
		lanes.max[0] = MAX(lanes.max[0], lanes.max[lane]);
		lanes.zeros[0] += lanes.zeros[lane];
	}
	mean = lanes.sum[0] / (double)count;
	for (size_t i = 0; i < grouped; i += NUMBERS_LANES)
		SIMD_UNROLL
	for (size_t lane = 0; lane < NUMBERS_LANES; lane++)
		squares[lane] += (values[i + lane] - mean) * (values[i + lane] - mean);
	for (size_t i = grouped; i < count; i++)
		squares[0] += (values[i] - mean) * (values[i] - mean);
	for (size_t lane = 1; lane < NUMBERS_LANES; lane++)
		squares[0] += squares[lane];
	*out =
		(struct moments){ count,	lanes.zeros[0], lanes.min[0],
				  lanes.max[0], mean,		squares[0] };
}
SIMD_FUNCTION(narrow_moments, (const double *values, size_t count, struct moments *out),
	      (values, count, out))

static void measure_narrow(enum ckptfs_dtype dtype, const void *data, uint64_t first, size_t count,
			   struct census *census)
{
	_Alignas(64) double values[NUMBERS_BLOCK];
	struct moments block;
	size_t finite = 0;

	numbers_to_double(dtype, data, first, count, values);
	narrow_moments(values, count, &block);
	if (!isfinite(block.mean)) {
		for (size_t i = 0; i < count; i++)
			if (isfinite(values[i]))
				values[finite++] = values[i];
			else
				++*(isnan(values[i]) ? &census->nans : &census->infs);
		if (!finite)
			return;
		narrow_moments(values, finite, &block);
	}
	moments_join(&census->finite, &block);
}

/* ---- BF16 and F32, in place ---- */

struct word_lanes {
	double sum[NUMBERS_LANES], squares[NUMBERS_LANES];
	float min[NUMBERS_LANES], max[NUMBERS_LANES];
	int32_t zeros[NUMBERS_LANES];
};

SIMD_INLINE void add_value(struct word_lanes *lanes, size_t lane, float value)
{
	lanes->sum[lane] += value;
	lanes->squares[lane] += (double)value * value;
	lanes->min[lane] = MIN(lanes->min[lane], value);
	lanes->max[lane] = MAX(lanes->max[lane], value);
	lanes->zeros[lane] += value == 0;
}

/* One pass, so the squares are taken about zero. */
SIMD_INLINE struct moments add_words(const uint32_t *words, size_t count, bool bf16)
{
	size_t values = bf16 ? 2 * count : count;
	struct word_lanes lanes = { 0 };

	for (size_t lane = 0; lane < NUMBERS_LANES; lane++)
		lanes.min[lane] = lanes.max[lane] = first_of_word(words[0], bf16);
	for (size_t i = 0; i < count; i += NUMBERS_LANES)
		SIMD_UNROLL
	for (size_t lane = 0; lane < NUMBERS_LANES; lane++) {
		add_value(&lanes, lane, first_of_word(words[i + lane], bf16));
		if (bf16)
			add_value(&lanes, lane, second_of_word(words[i + lane]));
	}
	for (size_t lane = 1; lane < NUMBERS_LANES; lane++) {
		lanes.sum[0] += lanes.sum[lane];
		lanes.squares[0] += lanes.squares[lane];
		lanes.min[0] = MIN(lanes.min[0], lanes.min[lane]);
		lanes.max[0] = MAX(lanes.max[0], lanes.max[lane]);
		lanes.zeros[0] += lanes.zeros[lane];
	}
	return (struct moments){ values,
				 lanes.zeros[0],
				 lanes.min[0],
				 lanes.max[0],
				 lanes.sum[0] / (double)values,
				 lanes.squares[0] };
}

SIMD_INLINE void word_moments_loop(const uint32_t *words, size_t count, bool bf16,
				   struct moments *out)
{
	*out = bf16 ? add_words(words, count, true) : add_words(words, count, false);
}
SIMD_FUNCTION(word_moments, (const uint32_t *words, size_t count, bool bf16, struct moments *out),
	      (words, count, bf16, out))

/*
 * False if the values have to be widened first, are not all finite, or lie so far from zero that
 * moving their squares to the mean would cancel more than two bits.
 */
static bool measure_in_place(enum ckptfs_dtype dtype, const uint32_t *data, uint64_t first,
			     size_t count, struct census *census)
{
	size_t words = numbers_words(dtype, count);
	struct moments stretch;
	long double excess;

	if (!words)
		return false;
	word_moments(data + numbers_words(dtype, first), words, dtype == CKPTFS_BF16, &stretch);
	excess = stretch.mean * stretch.mean * (long double)count;
	if (!isfinite(excess) || excess > 0.75 * stretch.squares)
		return false;
	stretch.squares -= excess;
	moments_join(&census->finite, &stretch);
	return true;
}

/* ---- Wide dtypes ---- */

static void measure_wide(enum ckptfs_dtype dtype, const void *data, uint64_t first, size_t count,
			 struct census *census)
{
	struct number values[NUMBERS_BLOCK];
	struct moments block = { .min = INFINITY, .max = -INFINITY };
	long double sum = 0;

	numbers_to_wide(dtype, data, first, count, values);
	for (size_t i = 0; i < count; i++) {
		long double value = values[i].real;

		if (dtypes[dtype].kind == DTYPE_COMPLEX)
			value = sqrtl(value * value + values[i].imag * values[i].imag);
		if (!isfinite(value)) {
			++*(isnan(value) ? &census->nans : &census->infs);
			continue;
		}
		values[block.count++].real = value;
		sum += value;
		block.min = MIN(block.min, value);
		block.max = MAX(block.max, value);
		block.zeros += value == 0;
	}
	if (!block.count)
		return;
	block.mean = sum / (long double)block.count;
	for (size_t i = 0; i < block.count; i++)
		block.squares += (values[i].real - block.mean) * (values[i].real - block.mean);
	moments_join(&census->finite, &block);
}

/* ---- Any dtype ---- */

void census_add(struct census *census, enum ckptfs_dtype dtype, const void *data, uint64_t count)
{
	for (uint64_t first = 0; numbers_known(dtype) && first < count; first += NUMBERS_STRETCH) {
		uint64_t end = MIN(first + NUMBERS_STRETCH, count);

		if (measure_in_place(dtype, data, first, end - first, census))
			continue;
		for (uint64_t at = first; at < end; at += NUMBERS_BLOCK)
			(numbers_narrow(dtype) ? measure_narrow : measure_wide)(
				dtype, data, at, MIN(NUMBERS_BLOCK, end - at), census);
	}
}
