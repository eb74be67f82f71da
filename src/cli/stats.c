/* ckptfs stats: each tensor of a checkpoint, or each checkpoint of a run. */
#include "analyze/numbers.h"
#include "cli/command.h"
#include "cli/print.h"
#include "cli/stats_run.h"
#include "store/mapped.h"
#include "view/columns.h"
#include "view/fold.h"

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

static int show_checkpoint(struct reading *reading, bool json, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf out = { 0 };

	TRY(reading_fill(reading, err));
	if (json) {
		reading_add_json(reading, &out);
		buf_puts(&out, "\n");
	} else {
		TRY(add_table(reading, &out, err));
		buf_puts(&out, "\n");
		reading_add_findings(reading, &out);
	}
	TRY(cli_print(&out, err));
	return reading->bad_tensors > 0;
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
		return stats_show_run(&reading, &steps, json, err);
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
