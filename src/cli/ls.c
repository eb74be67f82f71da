/* ckptfs ls: a checkpoint's summary or manifest, or the checkpoints of a tree. */
#include "cli/cli.h"
#include "cli/print.h"
#include "format/format.h"
#include "recipe/recipe.h"
#include "view/columns.h"
#include "view/summary.h"

struct tree {
	const struct ckptfs_options *options;
	bool json;
	size_t count;
	struct columns table;
	struct buf *out;
};

static void add_row(struct tree *tree, const char *path, const struct catalog *catalog,
		    const struct ckptfs_error *failure)
{
	struct totals totals = catalog ? catalog_totals(catalog) : (struct totals){ 0 };
	struct columns *table = &tree->table;

	columns_printf(table, "%s", path);
	if (catalog) {
		columns_printf(table, "%s", catalog->format);
		columns_printf(table, "%zu", catalog->tensors.count);
		columns_printf(table, "%s", human_size(totals.bytes).text);
		if (totals.incomplete)
			columns_printf(table, "%zu incomplete", totals.incomplete);
	} else {
		for (int i = 0; i < 3; i++)
			columns_printf(table, "-");
		columns_printf(table, "%s", failure->message);
	}
	columns_end_row(table, !catalog || totals.incomplete ? ROW_BAD : ROW_PLAIN);
}

static void add_object(struct tree *tree, const char *path, const struct catalog *catalog,
		       const struct ckptfs_error *failure)
{
	struct buf *out = tree->out;

	buf_puts(out, tree->count ? ",\n  {\"path\": " : "{\"checkpoints\": [\n  {\"path\": ");
	buf_add_json(out, path, strlen(path));
	if (catalog) {
		struct totals totals = catalog_totals(catalog);

		buf_printf(out,
			   ", \"format\": \"%s\", \"tensors\": %zu, \"incomplete\": %zu, "
			   "\"nbytes\": %" PRIu64,
			   catalog->format, catalog->tensors.count, totals.incomplete,
			   totals.bytes);
	} else {
		buf_puts(out, ", \"error\": ");
		buf_add_json(out, failure->message, strlen(failure->message));
	}
	buf_puts(out, "}");
}

static int add_checkpoint(void *arg, const char *path, struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;
	struct tree *tree = arg;
	struct ckptfs_error failure;

	if (recipe_open(path, tree->options, &catalog, &failure) == -ENOMEM)
		return error_no_memory(err);
	(tree->json ? add_object : add_row)(tree, path, catalog, &failure);
	tree->count++;
	return 0;
}

/* `err` says why the path is no checkpoint, and still does if none lies under it either. */
static int list_tree(const struct args *args, struct buf *out, struct ckptfs_error *err)
{
	struct tree tree = { .options = args->options,
			     .json = args_flag(args, "json"),
			     .table = { .align = "llrrl", .look = columns_look_of(stdout) },
			     .out = out };
	struct ckptfs_error no_checkpoint = *err;
	int rc;

	columns_heading(&tree.table, "CHECKPOINT\tFORMAT\tTENSORS\tSIZE");
	rc = format_walk(args->operands[0], add_checkpoint, &tree, err);
	if (rc == 0 && !tree.count)
		rc = error_set(err, ENODATA, "%s", no_checkpoint.message);
	else if (rc == 0 && tree.json)
		buf_puts(out, "\n]}\n");
	else if (rc == 0)
		rc = columns_print(&tree.table, out, err);
	columns_free(&tree.table);
	return rc;
}

static int run_ls(const struct args *args, struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;
	CLEANUP(buf_free) struct buf text = { 0 };
	unsigned look = columns_look_of(stdout);
	int rc = recipe_open(args->operands[0], args->options, &catalog, err);

	if (args_flag(args, "all"))
		look &= ~LOOK_FOLD;
	if (rc == -ENODATA)
		rc = list_tree(args, &text, err);
	else if (rc == 0 && args_flag(args, "json"))
		manifest_print(catalog, &text);
	else if (rc == 0)
		rc = summary_print(catalog, look, &text, err);
	TRY(rc);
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
