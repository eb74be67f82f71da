#include "analyze/diff.h"

#include <math.h>

#include "analyze/numbers.h"
#include "analyze/scan.h"

/* ---- Tensors ---- */

static void compare_piece(const struct piece *piece, const void *const data[2], void *result)
{
	const struct diff_entry *entry = piece->subject->total;
	const struct pairs pairs = { { entry->tensors[0]->dtype, entry->tensors[1]->dtype },
				     { data[0], data[1] },
				     piece->count,
				     *entry->tolerance };
	struct distance *distance = result;

	if (entry->skips && pairs.dtypes[0] == pairs.dtypes[1] &&
	    !memcmp(data[0], data[1], dtype_bytes(pairs.dtypes[0], piece->count)))
		distance->skipped = piece->count;
	else
		distance_add(distance, &pairs);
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
