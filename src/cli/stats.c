/* ckptfs stats: each tensor of a checkpoint, or each checkpoint of a run. */
#include "analyze/stats.h"

#include <math.h>

#include "analyze/numbers.h"
#include "analyze/steps.h"
#include "analyze/weights.h"
#include "cli/bar.h"
#include "cli/command.h"
#include "cli/print.h"
#include "recipe/recipe.h"
#include "store/mapped.h"
#include "view/columns.h"
#include "view/fold.h"
#include "view/summary.h"

#define MAX_CHUNKS_SHOWN 20

/* One checkpoint and what it holds. */
struct reading {
	struct engine *engine;
	const struct ckptfs_options *options;
	const char *path;
	struct catalog *catalog;
	struct stats_list list;
	size_t bad_tensors;
	uint64_t nans, infs;
	/* Of a run's step: the one before it, and how the weights stand. */
	const char *before;
	const struct catalog *opened_before; /* if that is still at hand */
	long double norm, distance;
};

static void reading_free(struct reading *reading)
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

static int reading_fill(struct reading *reading, struct ckptfs_error *err)
{
	TRY(recipe_open(reading->path, reading->options, &reading->catalog, err));
	return cli_run_task("reading", read_checkpoint, reading, err);
}

/* ---- One checkpoint ---- */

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

static void add_json(const struct reading *reading, struct buf *out)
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

static void add_row(struct columns *table, const struct buf *name, const struct tensor *tensor,
		    const struct stats *stats)
{
	struct figure figures[STATS_FIGURES];

	columns_text(table, name->data, name->len);
	columns_printf(table, "%s", dtypes[tensor->dtype].name);
	stats_figures(tensor, stats, figures);
	for (int i = 0; i < STATS_FIGURES; i++)
		columns_printf(table, "%s",
			       stats->values.finite.count ?
				       number_text(figures[i].value, figures[i].integer).text :
				       "-");
	columns_printf(table, "%s",
		       numbers_known(tensor->dtype) ?
			       number_text(stats->values.finite.zeros, true).text :
			       "-");
	columns_printf(table, "%" PRIu64, stats->values.nans);
	columns_printf(table, "%" PRIu64, stats->values.infs);
	columns_end_row(table, stats->values.nans || stats->values.infs ? ROW_BAD : ROW_PLAIN);
}

/* A folded row describes its tensors' values taken together. Bad and sound ones stay apart. */
static int add_table(const struct reading *reading, struct buf *out, struct ckptfs_error *err)
{
	CLEANUP(columns_free)
	struct columns table = { .align = "llrrrrrrr", .look = columns_look_of(stdout) };
	CLEANUP(fold_free) struct fold fold = { 0 };
	CLEANUP(buf_free) struct buf name = { 0 };
	AUTO_FREE struct stats *rows = calloc(reading->list.count + 1, sizeof(*rows));
	struct tensor **tensors = reading->catalog->tensors.items;
	bool folded = table.look & LOOK_FOLD && reading->list.count > FOLD_ABOVE;

	for (size_t i = 0; i < reading->list.count; i++) {
		const struct stats *stats = stats_of(&reading->list, tensors[i]);
		size_t kind[] = { tensors[i]->dtype, stats->bad.count > 0, folded ? 0 : i };
		const struct fold_group *group =
			fold_add(&fold, tensors[i]->name, tensors[i]->name_len, kind, sizeof(kind));

		if (!group || !rows)
			return error_no_memory(err);
		census_join(&rows[group->index].values, &stats->values);
	}
	columns_heading(&table, "TENSOR\tDTYPE\tMIN\tMAX\tMEAN\tSTD\tZERO\tNAN\tINF");
	for (size_t i = 0; i < fold.groups.count; i++) {
		name.len = 0;
		fold_name(fold.groups.items[i], &name);
		add_row(&table, &name, tensors[fold.groups.items[i]->first], &rows[i]);
	}
	TRY(buf_check(&name, err));
	return columns_print(&table, out, err);
}

static void add_findings(const struct reading *reading, struct buf *out)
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

static int show_checkpoint(struct reading *reading, bool json, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf out = { 0 };

	TRY(reading_fill(reading, err));
	if (json) {
		add_json(reading, &out);
		buf_puts(&out, "\n");
	} else {
		TRY(add_table(reading, &out, err));
		buf_puts(&out, "\n");
		add_findings(reading, &out);
	}
	TRY(cli_print(&out, err));
	return reading->bad_tensors > 0;
}

/* ---- A run ---- */

/* A step, with all of its parts. */
struct step_row {
	const char *path;
	uint64_t bytes, nans, infs;
	size_t tensors, bad_tensors, unreadable;
	long double norm, distance;
};

struct run {
	const struct reading *like; /* the engine and options, and the run's folder */
	bool json;
	struct columns table;
	struct step_row row, farthest;
	const char *last_path; /* of the last step that was read, which stays open for the next */
	struct catalog *last;
	size_t distances;
	struct buf first_bad; /* the end of the report */
	size_t count, unreadable;
};

static void run_free(struct run *run)
{
	columns_free(&run->table);
	buf_free(&run->first_bad);
	catalog_freep(&run->last);
}

static void note_first_bad(struct run *run, const struct reading *reading)
{
	if (run->json) {
		buf_add_json(&run->first_bad, reading->path, strlen(reading->path));
		return;
	}
	buf_puts(&run->first_bad, "First in ");
	buf_add_printable(&run->first_bad, reading->path, strlen(reading->path));
	buf_puts(&run->first_bad, ". ");
	add_findings(reading, &run->first_bad);
}

static void join_step(struct step_row *row, const struct reading *reading, bool is_part)
{
	row->bytes += catalog_totals(reading->catalog).bytes;
	row->tensors += reading->list.count;
	row->bad_tensors += reading->bad_tensors;
	row->nans += reading->nans;
	row->infs += reading->infs;
	if (!is_part) {
		row->norm = reading->norm;
		row->distance = reading->distance;
	}
}

static void add_figure(struct columns *table, long double figure)
{
	columns_printf(table, "%s", isnan(figure) ? "-" : number_text(figure, false).text);
}

static void add_step_row(struct run *run)
{
	const struct step_row *row = &run->row;
	struct columns *table = &run->table;

	columns_text(table, row->path, strlen(row->path));
	if (row->unreadable && !row->tensors) {
		columns_printf(table, "unreadable");
	} else {
		columns_printf(table, "%s", human_size(row->bytes).text);
		columns_printf(table, "%zu", row->tensors);
		columns_printf(table, "%zu", row->bad_tensors);
		columns_printf(table, "%" PRIu64, row->nans);
		columns_printf(table, "%" PRIu64, row->infs);
		add_figure(table, row->norm);
		add_figure(table, row->distance);
		if (row->unreadable)
			columns_printf(table, "partly unreadable");
	}
	columns_end_row(table, row->unreadable || row->bad_tensors ? ROW_BAD : ROW_PLAIN);
	run->distances += !isnan(row->distance);
	if (row->distance > run->farthest.distance)
		run->farthest = *row;
}

/* JSON leaves at once, so that a long run takes no more memory than one checkpoint. */
static int print_step_json(const struct run *run, const struct reading *reading, const char *fault,
			   struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf out = { 0 };

	buf_puts(&out, run->count ? ",\n" : "{\"checkpoints\": [\n");
	if (fault) {
		buf_puts(&out, "{\"path\": ");
		buf_add_json(&out, reading->path, strlen(reading->path));
		buf_puts(&out, ", \"error\": ");
		buf_add_json(&out, fault, strlen(fault));
		buf_puts(&out, "}");
	} else {
		add_json(reading, &out);
	}
	return cli_print(&out, err);
}

/* One unreadable step, often the last of a run that crashed, does not hide the others. */
static int visit_step(struct run *run, const struct steps *steps, size_t index,
		      struct ckptfs_error *err)
{
	const struct run_item *item = &steps->items[index];
	CLEANUP(reading_free)
	struct reading reading = { run->like->engine, run->like->options, .path = item->path,
				   .before = item->is_part ? NULL : steps_before(steps, index) };
	const char *fault;

	reading.opened_before = reading.before == run->last_path ? run->last : NULL;
	fault = reading_fill(&reading, err) < 0 ? err->message : NULL;
	if (cli_caught_signal())
		return error_set(err, ECANCELED, "cancelled");
	if (!item->is_part)
		run->row = (struct step_row){ item->path, .norm = NAN, .distance = NAN };
	if (fault) {
		fprintf(stderr, "ckptfs: %s\n", fault);
		run->unreadable++;
		run->row.unreadable++;
	} else {
		join_step(&run->row, &reading, item->is_part);
		if (reading.bad_tensors && !run->first_bad.len)
			note_first_bad(run, &reading);
	}
	if (run->json)
		TRY(print_step_json(run, &reading, fault, err));
	else if (index + 1 == steps->count || !item[1].is_part)
		add_step_row(run);
	run->count++;
	if (!fault && !item->is_part) {
		catalog_freep(&run->last);
		run->last = TAKE(reading.catalog);
		run->last_path = item->path;
	}
	return 0;
}

static int show_run(const struct reading *like, const struct steps *steps, bool json,
		    struct ckptfs_error *err)
{
	CLEANUP(run_free)
	struct run run = { like, json,
			   .table = { .align = "lrrrrrrrl", .look = columns_look_of(stdout) } };
	CLEANUP(buf_free) struct buf out = { 0 };

	columns_heading(&run.table, "CHECKPOINT\tSIZE\tTENSORS\tBAD\tNAN\tINF\tNORM\tDISTANCE");
	for (size_t i = 0; i < steps->count; i++)
		TRY(visit_step(&run, steps, i, err));
	TRY(buf_check(&run.first_bad, err));
	if (json) {
		buf_printf(&out, "],\n\"first_bad\": %s}\n",
			   run.first_bad.len ? run.first_bad.data : "null");
	} else {
		TRY(columns_print(&run.table, &out, err));
		if (run.distances > 1 && run.farthest.path) {
			buf_puts(&out, "\nThe weights moved farthest on the way to ");
			buf_add_printable(&out, run.farthest.path, strlen(run.farthest.path));
			buf_puts(&out, ".\n");
		}
		if (run.first_bad.len || !run.unreadable)
			buf_printf(&out, "\n%s",
				   run.first_bad.len ? run.first_bad.data : "No NaN or Inf.\n");
	}
	TRY(cli_print(&out, err));
	if (run.unreadable && !run.first_bad.len)
		return error_set(err, EBADMSG, "%s: %zu of %zu checkpoints could not be read",
				 like->path, run.unreadable, run.count);
	return run.first_bad.len > 0;
}

static int run_stats(const struct args *args, struct ckptfs_error *err)
{
	CLEANUP(engine_freep) struct engine *engine = NULL;
	CLEANUP(steps_free) struct steps steps = { 0 };
	CLEANUP(reading_free)
	struct reading reading = { .options = args->options, .path = args->operands[0] };
	bool json = args_flag(args, "json");

	mapped_allow();
	TRY(steps_find(reading.path, &steps, err));
	TRY(engine_new(&args->options->engine, 0, &engine, err));
	reading.engine = engine;
	if (steps.is_run)
		return show_run(&reading, &steps, json, err);
	for (size_t i = 1; i < steps.count; i++) {
		error_format(err, 0, "%s is a checkpoint of its own, and is left out",
			     steps.items[i].path);
		fprintf(stderr, "ckptfs: %s\n", err->message);
	}
	return show_checkpoint(&reading, json, err);
}

const struct command command_stats = {
	.name = "stats",
	.operands = "SOURCE",
	.summary = "show each tensor's range and spread, and find NaN and Inf",
	.details =
		"Shows each tensor's minimum, maximum, mean and standard deviation, and names the\n"
		"chunks and files that hold NaN or Inf. For a run, gives each step a row, with\n"
		"its weights' norm and their distance from the step before. Exits with 1 if it\n"
		"finds NaN or Inf.",
	.min_operands = 1,
	.max_operands = 1,
	.takes = TAKES_OPTIONS,
	.flags = (const struct flag[]){ { "json", 0, NULL, "print JSON" }, { 0 } },
	.run = run_stats,
};
