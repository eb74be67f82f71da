#include "cli/reading.h"

#include <math.h>

#include "analyze/numbers.h"
#include "analyze/weights.h"
#include "cli/bar.h"
#include "recipe/recipe.h"

#define MAX_CHUNKS_SHOWN 20

void reading_free(struct reading *reading)
{
	stats_list_free(&reading->list);
	catalog_freep(&reading->catalog);
}

/* A step that cannot be read has said so in its own row. */
static int measure_distance(struct reading *reading, struct progress *progress,
			    struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *before = NULL;
	int rc = reading->opened_before ?
			 0 :
			 recipe_open(reading->before, reading->options, &before, err);

	rc = rc	   ?:
		     weights_distance(reading->engine, reading->catalog,
				      reading->opened_before ?: before, progress,
				      &reading->distance, err);
	return rc == -ECANCELED || rc == -ENOMEM ? rc : 0;
}

static int read_checkpoint(void *arg, struct progress *progress, struct ckptfs_error *err)
{
	struct reading *reading = arg;

	TRY(stats_measure(reading->engine, reading->catalog, progress, &reading->list, err));
	for (size_t i = 0; i < reading->list.count; i++) {
		const struct stats *stats =
			stats_of(&reading->list, reading->catalog->tensors.items[i]);

		reading->bad_tensors += stats->bad.count > 0;
		reading->nans += stats->values.nans;
		reading->infs += stats->values.infs;
	}
	reading->norm = weights_norm(reading->catalog, &reading->list);
	reading->distance = NAN;
	return reading->before && !isnan(reading->norm) ? measure_distance(reading, progress, err) :
							  0;
}

int reading_fill(struct reading *reading, struct ckptfs_error *err)
{
	TRY(recipe_open(reading->path, reading->options, &reading->catalog, err));
	return cli_run_task("reading", read_checkpoint, reading, err);
}

static void add_tensor_json(const struct tensor *tensor, const struct stats *stats, struct buf *out)
{
	struct figure figures[STATS_FIGURES];

	buf_add_json(out, tensor->name, tensor->name_len);
	buf_printf(out, ": {\"dtype\": \"%s\", \"count\": %" PRIu64, dtypes[tensor->dtype].name,
		   box_volume(tensor->ndim, tensor->shape));
	stats_figures(tensor, stats, figures);
	for (int i = 0; i < STATS_FIGURES; i++)
		number_add_json(out, figures[i].name, figures[i].value, figures[i].integer);
	if (numbers_known(tensor->dtype))
		number_add_json(out, "zero", stats->values.finite.zeros, true);
	buf_printf(out, ", \"nan\": %" PRIu64 ", \"inf\": %" PRIu64 ", \"bad_chunks\": [",
		   stats->values.nans, stats->values.infs);
	for (size_t i = 0; i < stats->bad.count; i++) {
		const struct bad_chunk *bad = &stats->bad.items[i];

		buf_printf(out, "%s{\"box\": \"", i ? ", " : "");
		box_format(out, tensor->ndim, bad->chunk->start, bad->chunk->size);
		buf_puts(out, "\", \"file\": ");
		buf_add_json(out, bad->chunk->origin, strlen(bad->chunk->origin));
		buf_printf(out, ", \"nan\": %" PRIu64 ", \"inf\": %" PRIu64 "}", bad->nans,
			   bad->infs);
	}
	buf_puts(out, "]}");
}

void reading_add_json(const struct reading *reading, struct buf *out)
{
	buf_puts(out, "{\"path\": ");
	buf_add_json(out, reading->path, strlen(reading->path));
	number_add_json(out, "norm", reading->norm, false);
	if (reading->before) {
		buf_puts(out, ", \"before\": ");
		buf_add_json(out, reading->before, strlen(reading->before));
		number_add_json(out, "distance", reading->distance, false);
	}
	buf_printf(out, ", \"nan\": %" PRIu64 ", \"inf\": %" PRIu64 ", \"tensors\": {",
		   reading->nans, reading->infs);
	for (size_t i = 0; i < reading->list.count; i++) {
		const struct tensor *tensor = reading->catalog->tensors.items[i];

		buf_puts(out, i ? ",\n  " : "\n  ");
		add_tensor_json(tensor, stats_of(&reading->list, tensor), out);
	}
	buf_puts(out, "}}");
}

void reading_add_findings(const struct reading *reading, struct buf *out)
{
	size_t chunks = 0;

	if (!reading->bad_tensors) {
		buf_puts(out, "No NaN or Inf.\n");
		return;
	}
	buf_printf(out, "NaN or Inf in %zu of %zu tensors:\n", reading->bad_tensors,
		   reading->list.count);
	for (size_t i = 0; i < reading->list.count; i++) {
		const struct tensor *tensor = reading->catalog->tensors.items[i];
		const struct stats *stats = stats_of(&reading->list, tensor);

		for (size_t j = 0; j < stats->bad.count; j++) {
			if (chunks++ >= MAX_CHUNKS_SHOWN)
				continue;
			buf_puts(out, "  ");
			buf_add_printable(out, tensor->name, tensor->name_len);
			buf_puts(out, ": ");
			stats_describe_chunk(tensor, &stats->bad.items[j], out);
			buf_puts(out, "\n");
		}
	}
	if (chunks > MAX_CHUNKS_SHOWN)
		buf_printf(out, "  and %zu more; --json lists them all\n",
			   chunks - MAX_CHUNKS_SHOWN);
}
