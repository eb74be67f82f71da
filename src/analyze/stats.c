#include "analyze/stats.h"

#include <math.h>

#include "analyze/numbers.h"
#include "analyze/scan.h"
#include "base/simd.h"

#define FIRST_VALUES 8

/*
 * Each block's squares are taken about its own mean, and blocks are joined by Chan's formula, so
 * neither a large mean nor a large count costs digits.
 */
void moments_join(struct moments *total, const struct moments *part)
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
			   struct stats *stats)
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
				++*(isnan(values[i]) ? &stats->nans : &stats->infs);
		if (!finite)
			return;
		narrow_moments(values, finite, &block);
	}
	moments_join(&stats->finite, &block);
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
			     size_t count, struct stats *stats)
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
	moments_join(&stats->finite, &stretch);
	return true;
}

/* ---- Wide dtypes ---- */

static void measure_wide(enum ckptfs_dtype dtype, const void *data, uint64_t first, size_t count,
			 struct stats *stats)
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
			++*(isnan(value) ? &stats->nans : &stats->infs);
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
	moments_join(&stats->finite, &block);
}

/* ---- Tensors ---- */

static void measure_piece(const struct piece *piece, const void *const data[2], void *result)
{
	enum ckptfs_dtype dtype = piece->subject->tensors[0]->dtype;

	for (uint64_t first = 0; numbers_known(dtype) && first < piece->count;
	     first += NUMBERS_STRETCH) {
		uint64_t end = MIN(first + NUMBERS_STRETCH, piece->count);

		if (measure_in_place(dtype, data[0], first, end - first, result))
			continue;
		for (uint64_t at = first; at < end; at += NUMBERS_BLOCK)
			(numbers_narrow(dtype) ? measure_narrow : measure_wide)(
				dtype, data[0], at, MIN(NUMBERS_BLOCK, end - at), result);
	}
}

static int merge_piece(const struct piece *piece, const void *result)
{
	struct stats *total = piece->subject->total;
	const struct stats *part = result;
	struct bad_chunk *bad = total->bad.count ? &total->bad.items[total->bad.count - 1] : NULL;

	moments_join(&total->finite, &part->finite);
	if (!part->nans && !part->infs)
		return 0;
	if (!bad || bad->chunk != piece->chunk)
		bad = ARRAY_PUSH(&total->bad);
	if (!bad)
		return -ENOMEM;
	*bad = (struct bad_chunk){ piece->chunk, bad->nans + part->nans, bad->infs + part->infs };
	total->nans += part->nans;
	total->infs += part->infs;
	return 0;
}

static int measure(struct engine *engine, const struct catalog *catalog, struct progress *progress,
		   const struct subject *subjects, size_t count, struct ckptfs_error *err)
{
	struct scan scan = { engine,	    { catalog }, progress, sizeof(struct stats),
			     measure_piece, merge_piece };

	return scan_run(&scan, subjects, count, err);
}

int stats_measure(struct engine *engine, const struct catalog *catalog, struct progress *progress,
		  struct stats_list *list, struct ckptfs_error *err)
{
	AUTO_FREE struct subject *subjects = calloc(catalog->tensors.count + 1, sizeof(*subjects));
	size_t count = 0;

	list->items = calloc(catalog->tensors.count + 1, sizeof(*list->items));
	if (!subjects || !list->items)
		return error_no_memory(err);
	list->count = catalog->tensors.count;
	for (size_t i = 0; i < list->count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];

		if (tensor->tied_to == tensor)
			subjects[count++] = (struct subject){ { tensor }, &list->items[i] };
	}
	return measure(engine, catalog, progress, subjects, count, err);
}

static void stats_free(struct stats *stats)
{
	free(stats->bad.items);
}

void stats_list_free(struct stats_list *list)
{
	for (size_t i = 0; i < list->count; i++)
		stats_free(&list->items[i]);
	free(list->items);
}

/* ---- Text ---- */

void stats_figures(const struct tensor *tensor, const struct stats *stats,
		   struct figure figures[STATS_FIGURES])
{
	const struct moments *finite = &stats->finite;
	bool integer = dtypes[tensor->dtype].kind < DTYPE_FLOAT;

	figures[0] = (struct figure){ "min", finite->min, integer };
	figures[1] = (struct figure){ "max", finite->max, integer };
	figures[2] = (struct figure){ "mean", finite->mean, false };
	figures[3] =
		(struct figure){ "std", sqrtl(finite->squares / MAX(finite->count, 1)), false };
	for (int i = 0; i < STATS_FIGURES && !finite->count; i++)
		figures[i].value = NAN;
}

void stats_describe_chunk(const struct tensor *tensor, const struct bad_chunk *bad, struct buf *out)
{
	if (bad->nans)
		buf_printf(out, "%" PRIu64 " NaN %s", bad->nans, bad->infs ? "and " : "");
	if (bad->infs)
		buf_printf(out, "%" PRIu64 " Inf ", bad->infs);
	buf_puts(out, "in chunk ");
	box_format(out, tensor->ndim, bad->chunk->start, bad->chunk->size);
	buf_puts(out, " of ");
	buf_add_printable(out, bad->chunk->origin, strlen(bad->chunk->origin));
}

static int add_first_values(struct engine *engine, const struct catalog *catalog,
			    const struct tensor *tensor, struct buf *out, struct ckptfs_error *err)
{
	uint64_t volume = box_volume(tensor->ndim, tensor->shape);
	size_t count = MIN(volume, FIRST_VALUES);
	enum dtype_kind kind = dtypes[tensor->dtype].kind;
	struct number values[FIRST_VALUES];
	double data[2 * FIRST_VALUES];
	struct request request = { tensor, .length = dtype_bytes(tensor->dtype, count),
				   .address = (uintptr_t)data };

	TRY(transfer_run(&(struct transfer){ engine, catalog, &request, 1, .width = 1 }, err));
	numbers_to_wide(tensor->dtype, data, 0, count, values);
	buf_puts(out, "first ");
	for (size_t i = 0; i < count; i++) {
		buf_printf(out, " %s", number_text(values[i].real, kind < DTYPE_FLOAT).text);
		if (kind == DTYPE_COMPLEX)
			buf_printf(out, "%c%sj", signbit(values[i].imag) ? '-' : '+',
				   number_text(fabsl(values[i].imag), false).text);
	}
	buf_puts(out, count < volume ? " ...\n" : "\n");
	return 0;
}

int stats_text(struct engine *engine, const struct catalog *catalog, const struct tensor *tensor,
	       struct progress *progress, struct buf *out, struct ckptfs_error *err)
{
	CLEANUP(stats_free) struct stats stats = { 0 };
	uint64_t volume = box_volume(tensor->ndim, tensor->shape);
	struct figure figures[STATS_FIGURES];

	TRY(measure(engine, catalog, progress, &(struct subject){ { tensor }, &stats }, 1, err));
	buf_printf(out, "dtype  %s\ncount  %" PRIu64 "\n", dtypes[tensor->dtype].name, volume);
	stats_figures(tensor, &stats, figures);
	for (int i = 0; i < STATS_FIGURES && stats.finite.count; i++)
		buf_printf(out, "%-6s %s\n", figures[i].name,
			   number_text(figures[i].value, figures[i].integer).text);
	buf_printf(out, "nan    %" PRIu64 "\ninf    %" PRIu64 "\n", stats.nans, stats.infs);
	if (numbers_known(tensor->dtype))
		buf_printf(out, "zero   %" PRIu64 "\n", stats.finite.zeros);
	if (numbers_known(tensor->dtype) && volume)
		TRY(add_first_values(engine, catalog, tensor, out, err));
	for (size_t i = 0; i < stats.bad.count; i++) {
		buf_puts(out, "bad    ");
		stats_describe_chunk(tensor, &stats.bad.items[i], out);
		buf_puts(out, "\n");
	}
	return buf_check(out, err);
}
