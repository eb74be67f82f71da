/* ckptfs ls: a checkpoint's summary or manifest, or the checkpoints of a tree. */
#include "analyze/steps.h"
#include "cli/command.h"
#include "cli/print.h"
#include "format/faults.h"
#include "format/folder.h"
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
		    const struct buf *parts, const struct ckptfs_error *failure)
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
		else if (parts->len)
			columns_text(table, parts->data, parts->len);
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

	buf_puts(out, tree->count ? ",\n  {\"path\": " : "\"checkpoints\": [\n  {\"path\": ");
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

/* In the table, a part of a step has a row of its own only if something is wrong with it. */
static int add_checkpoint(struct tree *tree, const struct steps *steps, size_t index,
			  struct ckptfs_error *err)
{
	const struct run_item *item = &steps->items[index];
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;
	CLEANUP(buf_free) struct buf parts = { 0 };
	struct ckptfs_error failure;

	if (recipe_open(item->path, tree->options, &catalog, &failure) == -ENOMEM)
		return error_no_memory(err);
	for (size_t i = index + 1; !item->is_part && i < steps->count && steps->items[i].is_part;
	     i++)
		buf_printf(&parts, "%s%s", parts.len ? ", " : "with ",
			   basename(steps->items[i].path));
	if (tree->json)
		add_object(tree, item->path, catalog, &failure);
	else if (!item->is_part || !catalog || catalog_totals(catalog).incomplete)
		add_row(tree, item->path, catalog, &parts, &failure);
	tree->count++;
	return buf_check(&parts, err);
}

/* JSON begins with the key of the list, and closes the object. */
static int list_steps(const struct args *args, const struct steps *steps, struct buf *out,
		      struct ckptfs_error *err)
{
	struct tree tree = { .options = args->options,
			     .json = args_flag(args, "json"),
			     .table = { .align = "llrrl", .look = columns_look_of(stdout) },
			     .out = out };
	int rc = 0;

	columns_heading(&tree.table, "CHECKPOINT\tFORMAT\tTENSORS\tSIZE");
	for (size_t i = 0; rc == 0 && i < steps->count; i++)
		rc = add_checkpoint(&tree, steps, i, err);
	if (rc == 0 && tree.json)
		buf_puts(out, "\n]}\n");
	else if (rc == 0)
		rc = columns_print(&tree.table, out, err);
	columns_free(&tree.table);
	return rc;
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
