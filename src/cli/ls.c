/* ckptfs ls: a checkpoint's summary or manifest, or the checkpoints of a tree. */
#include "analyze/steps.h"
#include "cli/command.h"
#include "cli/print.h"
#include "format/faults.h"
#include "format/folder.h"
#include "recipe/recipe.h"
#include "view/columns.h"
#include "view/summary.h"

/* Steps are opened side by side, but only as many as have this many chunks between them. */
#define MAX_OPEN 32
#define MAX_OPEN_CHUNKS 250000

/* What opening one checkpoint of a tree gave. */
struct finding {
	char *format, *failure; /* one or the other */
	size_t tensors;
	struct totals totals;
};

struct tree {
	const struct ckptfs_options *options;
	const struct steps *steps;
	struct finding *findings;
	size_t found; /* how many of them are known */
	uint64_t horizon;
};

static void tree_free(struct tree *tree)
{
	for (size_t i = 0; tree->findings && i < tree->steps->count; i++) {
		free(tree->findings[i].format);
		free(tree->findings[i].failure);
	}
	free(tree->findings);
}

static int open_step(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct tree *tree = arg;
	struct finding *finding = &tree->findings[tree->found + index];
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;
	int rc;

	SAME_LOOK(tree->horizon);
	rc = recipe_open(tree->steps->items[tree->found + index].path, tree->options, &catalog,
			 err);
	if (rc < 0)
		return rc != -ENOMEM && (finding->failure = strdup(err->message)) ?
			       0 :
			       error_no_memory(err);
	*finding = (struct finding){ strdup(catalog->format), .tensors = catalog->tensors.count,
				     .totals = catalog_totals(catalog) };
	return finding->format ? 0 : error_no_memory(err);
}

/* A run's steps are alike, so the largest so far tells how many of the next fit in memory. */
static int open_steps(struct tree *tree, struct workers *workers, struct ckptfs_error *err)
{
	size_t largest = 0;

	tree->horizon = look_horizon();
	while (tree->found < tree->steps->count) {
		size_t count = largest ? MIN(div_up(MAX_OPEN_CHUNKS, largest), MAX_OPEN) : 1;

		count = MIN(count, tree->steps->count - tree->found);
		TRY(workers_for(workers, count, MAX_OPEN, open_step, tree, NULL, err));
		for (; count--; tree->found++)
			largest = MAX(largest, tree->findings[tree->found].totals.chunks);
	}
	return 0;
}

/* A part of a step has a row of its own only if something is wrong with it. */
static void add_row(const struct tree *tree, size_t index, struct columns *table, struct buf *parts)
{
	const struct run_item *item = &tree->steps->items[index];
	const struct run_item *end = tree->steps->items + tree->steps->count;
	const struct finding *finding = &tree->findings[index];
	bool is_bad = finding->failure || finding->totals.incomplete;

	if (item->is_part && !is_bad)
		return;
	parts->len = 0;
	for (const struct run_item *part = item + 1; !item->is_part && part < end && part->is_part;
	     part++)
		buf_printf(parts, "%s%s", parts->len ? ", " : "with ", basename(part->path));
	columns_printf(table, "%s", item->path);
	if (finding->failure) {
		for (int i = 0; i < 3; i++)
			columns_printf(table, "-");
		columns_printf(table, "%s", finding->failure);
	} else {
		columns_printf(table, "%s", finding->format);
		columns_printf(table, "%zu", finding->tensors);
		columns_printf(table, "%s", human_size(finding->totals.bytes).text);
		if (finding->totals.incomplete)
			columns_printf(table, "%zu incomplete", finding->totals.incomplete);
		else if (parts->len)
			columns_text(table, parts->data, parts->len);
	}
	columns_end_row(table, is_bad ? ROW_BAD : ROW_PLAIN);
}

static int add_table(const struct tree *tree, struct buf *out, struct ckptfs_error *err)
{
	CLEANUP(columns_free)
	struct columns table = { .align = "llrrl", .look = columns_look_of(stdout) };
	CLEANUP(buf_free) struct buf parts = { 0 };

	columns_heading(&table, "CHECKPOINT\tFORMAT\tTENSORS\tSIZE");
	for (size_t i = 0; i < tree->steps->count; i++)
		add_row(tree, i, &table, &parts);
	TRY(buf_check(&parts, err));
	return columns_print(&table, out, err);
}

/* Begins with the key of the list, and closes the object. */
static void add_json(const struct tree *tree, struct buf *out)
{
	for (size_t i = 0; i < tree->steps->count; i++) {
		const struct finding *finding = &tree->findings[i];
		const char *path = tree->steps->items[i].path;

		buf_puts(out, i ? ",\n  {\"path\": " : "\"checkpoints\": [\n  {\"path\": ");
		buf_add_json(out, path, strlen(path));
		if (finding->failure) {
			buf_puts(out, ", \"error\": ");
			buf_add_json(out, finding->failure, strlen(finding->failure));
		} else {
			buf_printf(out,
				   ", \"format\": \"%s\", \"tensors\": %zu, \"incomplete\": %zu, "
				   "\"nbytes\": %" PRIu64,
				   finding->format, finding->tensors, finding->totals.incomplete,
				   finding->totals.bytes);
		}
		buf_puts(out, "}");
	}
	buf_puts(out, "\n]}\n");
}

static int list_steps(const struct args *args, const struct steps *steps, struct buf *out,
		      struct ckptfs_error *err)
{
	CLEANUP(engine_freep) struct engine *engine = NULL;
	CLEANUP(tree_free) struct tree tree = { args->options, .steps = steps };

	tree.findings = calloc(steps->count, sizeof(*tree.findings));
	if (!tree.findings)
		return error_no_memory(err);
	TRY(engine_new(NULL, 0, &engine, err));
	TRY(open_steps(&tree, engine->workers, err));
	if (!args_flag(args, "json"))
		return add_table(&tree, out, err);
	add_json(&tree, out);
	return 0;
}

/* Spares a lone checkpoint the walk, which opens each file beside it. `catalog` may be NULL. */
static int may_have_steps(const struct catalog *catalog, const char *path, struct ckptfs_error *err)
{
	CLEANUP(listing_free) struct listing folder = { 0 };
	AUTO_FREE char *absolute = NULL;

	if (!path_is_folder(path) || path_absolute(path, &absolute, NULL) < 0 ||
	    listing_read(&folder, absolute, NULL) < 0)
		return 0;
	for (size_t i = 0; i < folder.names.count; i++) {
		AUTO_FREE char *child = path_join(absolute, folder.names.items[i]);

		if (!child)
			return error_no_memory(err);
		if (strpbrk(folder.names.items[i], "0123456789") &&
		    !(catalog && table_get(&catalog->file_paths, child, strlen(child))) &&
		    path_is_folder(child))
			return 1;
	}
	return 0;
}

static int describe(const struct args *args, const struct catalog *catalog, struct buf *out,
		    struct ckptfs_error *err)
{
	unsigned look = columns_look_of(stdout) & ~(args_flag(args, "all") ? LOOK_FOLD : 0U);
	CLEANUP(engine_freep) struct engine *engine = NULL;

	if (args_flag(args, "json")) {
		manifest_print(catalog, out);
		return buf_check(out, err);
	}
	TRY(engine_new(&args->options->engine, 0, &engine, err));
	return summary_print(engine, catalog, look, out, err);
}

static int run_ls(const struct args *args, struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;
	CLEANUP(steps_free) struct steps steps = { 0 };
	CLEANUP(buf_free) struct buf text = { 0 };
	const char *path = args->operands[0];
	bool json = args_flag(args, "json");
	struct ckptfs_error failure;
	int rc, looks;

	ONE_LOOK;
	rc = recipe_open(path, args->options, &catalog, &failure);
	/* A final model or a latest step that is damaged does not hide the others. */
	if (rc == 0 || is_bad_content(rc) || rc == -EINPROGRESS)
		TRY(looks = may_have_steps(catalog, path, err));
	else
		looks = rc == -ENODATA;
	if (looks)
		TRY(steps_find(path, &steps, err));
	if (rc < 0 && !(rc == -ENODATA ? steps.count : steps.is_run))
		return error_set(err, -rc, "%s", failure.message);
	if (catalog)
		TRY(describe(args, catalog, &text, err));
	/* The list joins the manifest, as one more of its keys. */
	if (catalog && steps.is_run && json)
		text.len = (size_t)((char *)memrchr(text.data, '}', text.len) - text.data);
	if (!catalog || steps.is_run) {
		buf_puts(&text, !json ? (catalog ? "\n" : "") : catalog ? ", " : "{");
		TRY(list_steps(args, &steps, &text, err));
	}
	return cli_print(&text, err);
}

const struct command command_ls = {
	.name = "ls",
	.operands = "SOURCE",
	.summary = "list a checkpoint's tensors, or a folder's checkpoints",
	.min_operands = 1,
	.max_operands = 1,
	.takes = TAKES_SELECTION,
	.flags = (const struct flag[]){ { "json", 0, NULL, "print JSON: a checkpoint's manifest" },
					{ "all", 'a', NULL, "do not fold repeated layers" },
					{ 0 } },
	.run = run_ls,
};
