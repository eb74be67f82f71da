#include "analyze/diff.h"

#include <math.h>

#include "analyze/numbers.h"
#include "analyze/scan.h"
#include "base/simd.h"

static void distance_join(struct distance *total, const struct distance *part)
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

static void compare_narrow(const struct diff_entry *entry, const void *const data[2],
			   uint64_t first, size_t count, struct distance *total)
{
	_Alignas(64) double a[NUMBERS_BLOCK], b[NUMBERS_BLOCK];
	size_t padded = round_up(count, NUMBERS_LANES);
	struct distance block;

	numbers_to_double(entry->tensors[0]->dtype, data[0], first, count, a);
	numbers_to_double(entry->tensors[1]->dtype, data[1], first, count, b);
	for (size_t i = count; i < padded; i++)
		a[i] = b[i] = 0;
	narrow_distance(a, b, padded, *entry->tolerance, &block);
	if (!isfinite(block.squares)) {
		for (size_t i = 0; i < count; i++)
			if (!isfinite(a[i] - b[i])) {
				count_unmeasured(total, !SAME_NUMBER(a[i], b[i]));
				a[i] = b[i] = 0;
			}
		narrow_distance(a, b, padded, *entry->tolerance, &block);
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
static bool compare_in_place(const struct diff_entry *entry, const void *const data[2],
			     uint64_t first, size_t count, struct distance *total)
{
	enum ckptfs_dtype dtype = entry->tensors[0]->dtype;
	size_t skip = numbers_words(dtype, first), words = numbers_words(dtype, count);
	struct distance stretch;

	if (!words || dtype != entry->tensors[1]->dtype)
		return false;
	word_distance((const uint32_t *)data[0] + skip, (const uint32_t *)data[1] + skip, words,
		      dtype == CKPTFS_BF16, *entry->tolerance, &stretch);
	if (!isfinite(stretch.squares))
		return false;
	distance_join(total, &stretch);
	return true;
}

/* ---- Wide dtypes ---- */

static void compare_wide(const struct diff_entry *entry, const void *const data[2], uint64_t first,
			 size_t count, struct distance *total)
{
	struct number a[NUMBERS_BLOCK], b[NUMBERS_BLOCK];
	struct distance block = { 0 };

	numbers_to_wide(entry->tensors[0]->dtype, data[0], first, count, a);
	numbers_to_wide(entry->tensors[1]->dtype, data[1], first, count, b);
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
			gap > entry->tolerance->absolute + entry->tolerance->relative * size;
	}
	distance_join(total, &block);
}

/* ---- Tensors ---- */

/* Without the values, a cell whose bytes differ counts as one mismatch. */
static void compare_cells(enum ckptfs_dtype dtype, const char *a, const char *b, uint64_t count,
			  struct distance *total)
{
	size_t size = dtypes[dtype].cell_size;

	for (uint64_t at = 0; at < dtype_bytes(dtype, count); at += size)
		count_unmeasured(total, memcmp(a + at, b + at, size) != 0);
}

static void compare_piece(const struct piece *piece, const void *const data[2], void *result)
{
	const struct diff_entry *entry = piece->subject->total;
	enum ckptfs_dtype dtype = entry->tensors[0]->dtype;
	bool narrow = numbers_narrow(dtype) && numbers_narrow(entry->tensors[1]->dtype);

	if (entry->skips && dtype == entry->tensors[1]->dtype &&
	    !memcmp(data[0], data[1], dtype_bytes(dtype, piece->count))) {
		((struct distance *)result)->skipped = piece->count;
		return;
	}
	if (!numbers_known(dtype)) {
		compare_cells(dtype, data[0], data[1], piece->count, result);
		return;
	}
	for (uint64_t first = 0; first < piece->count; first += NUMBERS_STRETCH) {
		uint64_t end = MIN(first + NUMBERS_STRETCH, piece->count);

		if (compare_in_place(entry, data, first, end - first, result))
			continue;
		for (uint64_t at = first; at < end; at += NUMBERS_BLOCK)
			(narrow ? compare_narrow : compare_wide)(
				entry, data, at, MIN(NUMBERS_BLOCK, end - at), result);
	}
}

static int merge_piece(const struct piece *piece, const void *result)
{
	struct diff_entry *entry = piece->subject->total;

	distance_join(&entry->distance, result);
	if (entry->distance.mismatches)
		entry->verdict = DIFF_NUMBERS;
	else if (entry->distance.max_abs)
		entry->verdict = DIFF_CLOSE;
	return 0;
}

static bool is_integer(enum ckptfs_dtype dtype)
{
	return dtypes[dtype].kind == DTYPE_SIGNED || dtypes[dtype].kind == DTYPE_UNSIGNED;
}

static bool comparable(enum ckptfs_dtype a, enum ckptfs_dtype b)
{
	return a == b || (is_integer(a) && is_integer(b)) ||
	       (dtypes[a].kind == dtypes[b].kind && numbers_known(a) && numbers_known(b));
}

/* What can be told without reading. */
static enum verdict first_verdict(const struct diff_entry *entry)
{
	const struct tensor *a = entry->tensors[0], *b = entry->tensors[1];

	if (!b && !entry->values[1])
		return DIFF_ONLY_A;
	if (!a && !entry->values[0])
		return DIFF_ONLY_B;
	if (!a || !b)
		return a || b ? DIFF_DTYPE : DIFF_EQUAL;
	if (a->ndim != b->ndim ||
	    (a->ndim && memcmp(a->shape, b->shape, (size_t)a->ndim * sizeof(*a->shape)) != 0))
		return DIFF_SHAPE;
	return comparable(a->dtype, b->dtype) ? DIFF_EQUAL : DIFF_DTYPE;
}

/*
 * The first pass skips pieces with the same bytes. A tensor that differs elsewhere needs their norm
 * after all, and gets a second pass.
 */
static int compare_tensors(struct diff *diff, bool first, struct progress *progress,
			   struct ckptfs_error *err)
{
	AUTO_FREE struct subject *subjects = calloc(diff->entries.count + 1, sizeof(*subjects));
	struct scan scan = { diff->engine,  { diff->catalogs[0], diff->catalogs[1] },
			     progress,	    sizeof(struct distance),
			     compare_piece, merge_piece };
	size_t count = 0;

	if (!subjects)
		return error_no_memory(err);
	for (size_t i = 0; i < diff->entries.count; i++) {
		struct diff_entry *entry = &diff->entries.items[i];

		if (first ? entry->verdict != DIFF_EQUAL || !entry->tensors[0] :
			    !entry->distance.skipped || !entry->distance.squares)
			continue;
		entry->skips = first;
		entry->distance = (struct distance){ 0 };
		subjects[count++] =
			(struct subject){ { entry->tensors[0], entry->tensors[1] }, entry };
	}
	return scan_run(&scan, subjects, count, err);
}

int diff_measure(struct diff *diff, struct progress *progress, long double *out,
		 struct ckptfs_error *err)
{
	struct distance total = { 0 };

	*out = NAN;
	for (size_t i = 0; i < diff->entries.count; i++) {
		struct diff_entry *entry = &diff->entries.items[i];

		entry->tolerance = &diff->tolerance;
		entry->verdict = first_verdict(entry);
		if (entry->verdict != DIFF_EQUAL)
			return 0;
	}
	TRY(compare_tensors(diff, true, progress, err));
	for (size_t i = 0; i < diff->entries.count; i++)
		distance_join(&total, &diff->entries.items[i].distance);
	if (diff->entries.count && !total.unmeasured)
		*out = sqrtl(total.squares);
	return 0;
}

/* ---- Checkpoints ---- */

static int compare_values(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct diff *diff = arg;
	struct diff_entry *entry = &diff->entries.items[index];
	int verdict;

	if (!entry->values[0] || !entry->values[1])
		return 0;
	TRY(verdict = diff->judge_values(diff, entry->values, err));
	entry->verdict = verdict;
	return 0;
}

static int add_entry(struct diff *diff, int side, const char *name, size_t len,
		     struct ckptfs_error *err)
{
	struct diff_entry entry = { name, len, .tolerance = &diff->tolerance,
				    .order = diff->entries.count };
	struct diff_entry *added;

	for (int i = 0; i < 2; i++) {
		entry.tensors[i] = catalog_tensor(diff->catalogs[i], name, len);
		entry.values[i] = catalog_value(diff->catalogs[i], name, len);
	}
	entry.verdict = first_verdict(&entry);
	if (side == 1 && entry.verdict != DIFF_ONLY_B)
		return 0;
	added = ARRAY_PUSH(&diff->entries);
	if (!added)
		return error_no_memory(err);
	*added = entry;
	return 0;
}

static int worst_first(const void *left, const void *right)
{
	const struct diff_entry *a = left, *b = right;
	long double far_a = distance_relative(&a->distance);
	long double far_b = distance_relative(&b->distance);

	if (a->verdict != b->verdict)
		return COMPARE(a->verdict, b->verdict);
	if (!a->distance.unmeasured != !b->distance.unmeasured)
		return a->distance.unmeasured ? -1 : 1;
	return far_a != far_b ? COMPARE(far_b, far_a) : COMPARE(a->order, b->order);
}

int diff_run(struct diff *diff, struct progress *progress, struct ckptfs_error *err)
{
	for (int side = 0; side < 2; side++) {
		const struct catalog *catalog = diff->catalogs[side];

		for (size_t i = 0; i < catalog->tensors.count; i++)
			TRY(add_entry(diff, side, catalog->tensors.items[i]->name,
				      catalog->tensors.items[i]->name_len, err));
		for (size_t i = 0; i < catalog->values.count; i++)
			TRY(add_entry(diff, side, catalog->values.items[i]->name,
				      catalog->values.items[i]->name_len, err));
	}
	TRY(compare_tensors(diff, true, progress, err));
	TRY(compare_tensors(diff, false, progress, err));
	TRY(workers_for(diff->engine->workers, diff->entries.count, diff->engine->cpus,
			compare_values, diff, progress, err));
	if (diff->entries.count)
		qsort(diff->entries.items, diff->entries.count, sizeof(struct diff_entry),
		      worst_first);
	return 0;
}

void diff_free(struct diff *diff)
{
	free(diff->entries.items);
}
