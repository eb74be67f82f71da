/* ckptfs diff: how two checkpoints differ, worst first. */
#include "analyze/diff.h"

#include <math.h>

#include "analyze/numbers.h"
#include "cli/bar.h"
#include "cli/command.h"
#include "cli/print.h"
#include "cli/values.h"
#include "recipe/recipe.h"
#include "store/mapped.h"
#include "view/columns.h"
#include "view/fold.h"

static const char *const verdict_names[] = {
	[DIFF_SHAPE] = "shape",	  [DIFF_DTYPE] = "dtype",   [DIFF_NUMBERS] = "numbers",
	[DIFF_VALUE] = "value",	  [DIFF_ONLY_A] = "only_a", [DIFF_ONLY_B] = "only_b",
	[DIFF_UNSURE] = "unsure", [DIFF_CLOSE] = "close",   [DIFF_EQUAL] = "equal",
};

/* ---- Output ---- */

static bool was_measured(const struct diff_entry *entry)
{
	return entry->tensors[0] &&
	       (entry->verdict == DIFF_NUMBERS || entry->verdict >= DIFF_CLOSE);
}

static enum verdict worst(const struct diff *diff)
{
	return diff->entries.count ? diff->entries.items[0].verdict : DIFF_EQUAL;
}

/* The entries under one folded name, or all: their largest figures, and all their mismatches. */
struct row {
	long double max_abs, relative;
	uint64_t mismatches, count;
};

static void join_row(struct row *row, const struct diff_entry *entry)
{
	row->max_abs = MAX(row->max_abs, entry->distance.max_abs);
	row->relative = MAX(row->relative, distance_relative(&entry->distance));
	row->mismatches += entry->distance.mismatches;
	row->count += box_volume(entry->tensors[0]->ndim, entry->tensors[0]->shape);
}

/* What is tied on both sides counts once. */
static struct row total_of(const struct diff *diff)
{
	struct row total = { 0 };

	for (size_t i = 0; i < diff->entries.count; i++) {
		const struct diff_entry *entry = &diff->entries.items[i];
		const struct tensor *a = entry->tensors[0], *b = entry->tensors[1];

		if (was_measured(entry) && (a->tied_to == a || b->tied_to == b))
			join_row(&total, entry);
	}
	return total;
}

static void add_shape(const struct tensor *tensor, struct buf *out)
{
	buf_puts(out, "[");
	for (int d = 0; d < tensor->ndim; d++)
		buf_printf(out, "%s%" PRId64, d ? ", " : "", tensor->shape[d]);
	buf_puts(out, "]");
}

static void add_entry_json(const struct diff_entry *entry, struct buf *out)
{
	buf_puts(out, "{\"name\": ");
	buf_add_json(out, entry->name, entry->name_len);
	buf_printf(out, ", \"verdict\": \"%s\"", verdict_names[entry->verdict]);
	for (int side = 0; side < 2; side++) {
		if (!entry->tensors[side])
			continue;
		buf_printf(out, ", \"%c\": {\"dtype\": \"%s\", \"shape\": ", 'a' + side,
			   dtypes[entry->tensors[side]->dtype].name);
		add_shape(entry->tensors[side], out);
		buf_puts(out, "}");
	}
	if (was_measured(entry)) {
		number_add_json(out, "max_abs", entry->distance.max_abs, false);
		number_add_json(out, "relative_l2", distance_relative(&entry->distance), false);
		number_add_json(out, "mismatches", entry->distance.mismatches, true);
		number_add_json(out, "unmeasured", entry->distance.unmeasured, true);
	}
	buf_puts(out, "}");
}

static void add_json(const struct diff *diff, struct buf *out)
{
	struct row total = total_of(diff);

	buf_printf(out,
		   "{\"same\": %s, \"mismatches\": %" PRIu64 ", \"elements\": %" PRIu64
		   ", \"entries\": [",
		   worst(diff) < DIFF_CLOSE ? "false" : "true", total.mismatches, total.count);
	for (size_t i = 0; i < diff->entries.count; i++) {
		buf_puts(out, i ? ",\n  " : "\n  ");
		add_entry_json(&diff->entries.items[i], out);
	}
	buf_puts(out, "]}\n");
}

static void describe_side(const struct tensor *tensor, struct buf *out)
{
	buf_printf(out, "%s ", tensor ? dtypes[tensor->dtype].name : "no");
	if (tensor)
		add_shape(tensor, out);
	else
		buf_puts(out, "tensor");
}

static void describe(const struct diff_entry *entry, struct buf *out)
{
	switch (entry->verdict) {
	case DIFF_SHAPE:
	case DIFF_DTYPE:
		describe_side(entry->tensors[0], out);
		buf_puts(out, " in A, ");
		describe_side(entry->tensors[1], out);
		buf_puts(out, " in B");
		break;
	case DIFF_NUMBERS:
		if (!numbers_known(entry->tensors[0]->dtype))
			buf_puts(out, "different bytes");
		else if (entry->distance.unmeasured)
			buf_puts(out, "NaN or Inf in different places");
		break;
	case DIFF_VALUE:
		buf_puts(out, "different value");
		break;
	case DIFF_UNSURE:
		buf_puts(out, "not fully compared");
		break;
	case DIFF_ONLY_A:
	case DIFF_ONLY_B:
		buf_puts(out, entry->verdict == DIFF_ONLY_A ? "only in A" : "only in B");
		break;
	default:
		buf_puts(out, "within the tolerance");
	}
}

static void add_row(struct columns *table, const struct diff_entry *entry, const struct row *row,
		    const struct buf *name, const struct buf *note)
{
	columns_text(table, name->data, name->len);
	if (was_measured(entry)) {
		columns_printf(table, "%s", number_text(row->max_abs, false).text);
		columns_printf(table, "%s", number_text(row->relative, false).text);
		columns_printf(table, "%" PRIu64 " of %" PRIu64, row->mismatches, row->count);
	} else {
		for (int i = 0; i < 3; i++)
			columns_printf(table, "-");
	}
	if (note->len)
		columns_text(table, note->data, note->len);
	columns_end_row(table, entry->verdict == DIFF_CLOSE ? ROW_FAINT :
			       entry->verdict < DIFF_NUMBERS || entry->distance.unmeasured ?
							      ROW_BAD :
							      ROW_PLAIN);
}

static int add_table(const struct diff_entry *entries, size_t count, struct buf *out,
		     struct ckptfs_error *err)
{
	CLEANUP(columns_free)
	struct columns table = { .align = "lrrrl", .look = columns_look_of(stdout) };
	CLEANUP(fold_free) struct fold fold = { 0 };
	CLEANUP(buf_free) struct buf name = { 0 }, note = { 0 };
	AUTO_FREE struct row *rows = calloc(count, sizeof(*rows));

	for (size_t i = 0; i < count; i++) {
		const struct fold_group *group;

		note.len = 0;
		describe(&entries[i], &note);
		if (!(table.look & LOOK_FOLD) || count <= FOLD_ABOVE)
			buf_add(&note, &i, sizeof(i));
		group = fold_add(&fold, entries[i].name, entries[i].name_len, note.data, note.len);
		if (!group || !rows)
			return error_no_memory(err);
		if (was_measured(&entries[i]))
			join_row(&rows[group->index], &entries[i]);
	}
	columns_heading(&table, "NAME\tMAX ABS\tREL L2\tMISMATCHES");
	for (size_t i = 0; i < fold.groups.count; i++) {
		const struct diff_entry *entry = &entries[fold.groups.items[i]->first];

		name.len = note.len = 0;
		fold_name(fold.groups.items[i], &name);
		describe(entry, &note);
		add_row(&table, entry, &rows[i], &name, &note);
	}
	TRY(buf_check(&name, err));
	TRY(buf_check(&note, err));
	return columns_print(&table, out, err);
}

static int add_text(const struct diff *diff, struct buf *out, struct ckptfs_error *err)
{
	size_t counts[DIFF_EQUAL + 1] = { 0 }, total = diff->entries.count, alone;
	struct row all = total_of(diff);

	for (size_t i = 0; i < total; i++)
		counts[diff->entries.items[i].verdict]++;
	alone = counts[DIFF_ONLY_A] + counts[DIFF_ONLY_B];
	if (counts[DIFF_EQUAL] < total) {
		TRY(add_table(diff->entries.items, total - counts[DIFF_EQUAL], out, err));
		buf_puts(out, "\n");
	}
	if (all.mismatches)
		buf_printf(out, "%" PRIu64 " of %" PRIu64 " elements do not match (%.3g%%).\n",
			   all.mismatches, all.count,
			   100.0 * (double)all.mismatches / (double)all.count);
	if (worst(diff) < DIFF_UNSURE)
		buf_printf(out, "Different: %zu unequal, %zu only in A, %zu only in B, ",
			   total - alone - counts[DIFF_UNSURE] - counts[DIFF_CLOSE] -
				   counts[DIFF_EQUAL],
			   counts[DIFF_ONLY_A], counts[DIFF_ONLY_B]);
	else
		buf_puts(out, counts[DIFF_UNSURE] ? "Undecided: " : "Same: ");
	if (counts[DIFF_UNSURE])
		buf_printf(out, "%zu not fully compared, ", counts[DIFF_UNSURE]);
	if (counts[DIFF_CLOSE])
		buf_printf(out, "%zu within the tolerance, ", counts[DIFF_CLOSE]);
	buf_printf(out, "%zu equal.\n", counts[DIFF_EQUAL]);
	if (alone == total && counts[DIFF_ONLY_A] && counts[DIFF_ONLY_B])
		buf_puts(out,
			 "No name is on both sides: --strip-a and --strip-b remove prefixes.\n");
	return 0;
}

/* ---- The command ---- */

static int parse_tolerance(const struct args *args, const char *flag, double *out,
			   struct ckptfs_error *err)
{
	const char *text = args_flag(args, flag);
	char *end;

	if (!text)
		return 0;
	*out = strtod(text, &end);
	if (end == text || *end || !isfinite(*out) || *out < 0)
		return error_set(err, EINVAL, "%s: '%s' is not a number of 0 or more", flag, text);
	return 0;
}

/* The values of a side's own flag, such as --strip-a, then those that both sides share. */
static int side_list(const struct args *args, const char *flag, const struct string_list *shared,
		     struct string_list *out, struct ckptfs_error *err)
{
	const char *value;
	int rc = 0;

	for (size_t at = 0; (value = args_next(args, flag, &at));)
		rc |= string_list_add(out, value);
	for (size_t i = 0; i < shared->count; i++)
		rc |= string_list_add(out, shared->items[i]);
	return rc ? error_no_memory(err) : 0;
}

/* Both are opened at once, and a fault of A is the one to report. */
struct side {
	const struct args *args;
	struct catalog *catalog;
	int rc;
	struct ckptfs_error failure;
};

static void sides_free(struct side (*sides)[2])
{
	for (int i = 0; i < 2; i++)
		catalog_freep(&(*sides)[i].catalog);
}

static int open_side(const struct args *args, size_t side, struct catalog **out,
		     struct ckptfs_error *err)
{
	CLEANUP(string_list_free) struct string_list select = { 0 }, exclude = { 0 }, strip = { 0 };
	struct ckptfs_options options = *args->options;

	TRY(side_list(args, side ? "select-b" : "select-a", &options.select, &select, err));
	TRY(side_list(args, side ? "exclude-b" : "exclude-a", &options.exclude, &exclude, err));
	TRY(side_list(args, side ? "strip-b" : "strip-a", &options.strip, &strip, err));
	options.select = select;
	options.exclude = exclude;
	options.strip = strip;
	return recipe_open(args->operands[side], &options, out, err);
}

static int open_one(void *sides, size_t index, struct ckptfs_error *err)
{
	struct side *side = (struct side *)sides + index;

	(void)err;
	side->rc = open_side(side->args, index, &side->catalog, &side->failure);
	return 0;
}

static int compare(void *diff, struct progress *progress, struct ckptfs_error *err)
{
	return diff_run(diff, progress, err);
}

static int run_diff(const struct args *args, struct ckptfs_error *err)
{
	CLEANUP(sides_free) struct side sides[2] = { { .args = args }, { .args = args } };
	CLEANUP(engine_freep) struct engine *engine = NULL;
	CLEANUP(diff_free) struct diff diff = { .judge_values = judge_values };
	CLEANUP(buf_free) struct buf out = { 0 };

	mapped_allow();
	TRY(parse_tolerance(args, "atol", &diff.tolerance.absolute, err));
	TRY(parse_tolerance(args, "rtol", &diff.tolerance.relative, err));
	TRY(engine_new(&args->options->engine, 0, &engine, err));
	TRY(workers_for(engine->workers, 2, 2, open_one, sides, NULL, err));
	for (int i = 0; i < 2; i++) {
		if (sides[i].rc < 0)
			return error_set(err, -sides[i].rc, "%s", sides[i].failure.message);
		diff.catalogs[i] = sides[i].catalog;
	}
	diff.engine = engine;
	TRY(cli_run_task("comparing", compare, &diff, err));
	if (args_flag(args, "json"))
		add_json(&diff, &out);
	else
		TRY(add_text(&diff, &out, err));
	TRY(cli_print(&out, err));
	if (worst(&diff) == DIFF_UNSURE)
		return error_set(
			err, ENOTSUP,
			"value '%s': a Python object that can be compared only in part; --exclude leaves it out",
			diff.entries.items[0].name);
	return worst(&diff) < DIFF_UNSURE;
}

const struct command command_diff = {
	.name = "diff",
	.operands = "A B",
	.summary = "compare two checkpoints by value",
	.details =
		"Compares two checkpoints by value, whatever their formats and shardings, and lists\n"
		"the differences, worst first. Elements match if |a - b| <= atol + rtol * |b|, or\n"
		"if both are NaN. Exits with 0 if everything matches, and with 1 if not.",
	.min_operands = 2,
	.max_operands = 2,
	.takes = TAKES_OPTIONS,
	.flags =
		(const struct flag[]){
			{ "json", 0, NULL, "print JSON" },
			{ "atol", 0, "X", "the absolute tolerance; 0 by default" },
			{ "rtol", 0, "X", "the relative tolerance; 0 by default" },
			{ "select-a", 0, "GLOB", "as --select, for A alone" },
			{ "select-b", 0, "GLOB", "as --select, for B alone" },
			{ "exclude-a", 0, "GLOB", "as --exclude, for A alone" },
			{ "exclude-b", 0, "GLOB", "as --exclude, for B alone" },
			{ "strip-a", 0, "PREFIX", "as --strip, for A alone" },
			{ "strip-b", 0, "PREFIX", "as --strip, for B alone" },
			{ 0 },
		},
	.run = run_diff,
};
