#include "analyze/stats.h"

#include <math.h>

#include "analyze/numbers.h"
#include "analyze/scan.h"

#define FIRST_VALUES 8

/* ---- Tensors ---- */

static void measure_piece(const struct piece *piece, const void *const data[2], void *result)
{
	census_add(result, piece->subject->tensors[0]->dtype, data[0], piece->count);
}

static int merge_piece(const struct piece *piece, const void *result)
{
	struct stats *total = piece->subject->total;
	const struct census *part = result;
	struct bad_chunk *bad = total->bad.count ? &total->bad.items[total->bad.count - 1] : NULL;

	census_join(&total->values, part);
	if (!part->nans && !part->infs)
		return 0;
	if (!bad || bad->chunk != piece->chunk)
		bad = ARRAY_PUSH(&total->bad);
	if (!bad)
		return -ENOMEM;
	*bad = (struct bad_chunk){ piece->chunk, bad->nans + part->nans, bad->infs + part->infs };
	return 0;
}

static int measure(struct engine *engine, const struct catalog *catalog, struct progress *progress,
		   const struct subject *subjects, size_t count, struct ckptfs_error *err)
{
	struct scan scan = { engine,	    { catalog }, progress, sizeof(struct census),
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
	const struct moments *finite = &stats->values.finite;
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
	for (int i = 0; i < STATS_FIGURES && stats.values.finite.count; i++)
		buf_printf(out, "%-6s %s\n", figures[i].name,
			   number_text(figures[i].value, figures[i].integer).text);
	buf_printf(out, "nan    %" PRIu64 "\ninf    %" PRIu64 "\n", stats.values.nans,
		   stats.values.infs);
	if (numbers_known(tensor->dtype))
		buf_printf(out, "zero   %" PRIu64 "\n", stats.values.finite.zeros);
	if (numbers_known(tensor->dtype) && volume)
		TRY(add_first_values(engine, catalog, tensor, out, err));
	for (size_t i = 0; i < stats.bad.count; i++) {
		buf_puts(out, "bad    ");
		stats_describe_chunk(tensor, &stats.bad.items[i], out);
		buf_puts(out, "\n");
	}
	return buf_check(out, err);
}
