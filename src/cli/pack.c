/* ckptfs pack: write any checkpoint as a pack. */
#include "cli/assets.h"
#include "cli/bar.h"
#include "cli/command.h"
#include "cli/original.h"
#include "cli/split.h"
#include "format/model/assets.h"
#include "recipe/recipe.h"
#include "write/writer.h"

static int refuse_own_source(const struct catalog *catalog, const char *path,
			     struct ckptfs_error *err)
{
	struct stat status;

	if (path_stat(path, &status, NULL) < 0)
		return 0;
	/* A mount does not tell which files lie behind it. */
	if (catalog->mount_generation)
		return error_set(
			err, EEXIST,
			"%s: exists, and may be a file of the mounted source; choose another name",
			path);
	for (size_t i = 0; i < catalog->files.count; i++) {
		if (file_is_same(&catalog->files.items[i]->file, &status))
			return error_set(err, EINVAL,
					 "%s: is a file of the source; choose another name", path);
	}
	return 0;
}

/* Tied tensors are stored once only if they are cut alike. The first that is cut decides. */
static void share_cuts(struct split *split, const struct catalog *catalog)
{
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		int *shared = &split->dims[catalog->tensors.items[i]->tied_to->index];

		if (*shared < 0)
			*shared = split->dims[i];
	}
	for (size_t i = 0; i < catalog->tensors.count; i++)
		split->dims[i] = split->dims[catalog->tensors.items[i]->tied_to->index];
}

/* Adds one rank's tiles or, for rank -1, the tensors that every rank reads whole. */
static int add_tiles(struct ckptfs_writer *writer, const struct catalog *catalog,
		     const struct split *split, int64_t rank, struct ckptfs_error *err)
{
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];
		struct box box;

		if ((split->dims[i] < 0) != (rank < 0))
			continue;
		split_box(split, tensor, rank, &box);
		TRY(writer_add_box(writer, catalog, tensor, &box, err));
	}
	return 0;
}

static int write_pack(const struct args *args, struct catalog *catalog, const struct split *split,
		      struct cli_bar *bar, struct ckptfs_error *err)
{
	const struct ckptfs_options settings = { .engine = args->options->engine };
	unsigned flags = args_flag(args, "compress") ? CKPTFS_WRITE_COMPRESS : 0;
	CLEANUP(ckptfs_writer_freep) struct ckptfs_writer *writer = NULL;
	struct original source = { catalog, &settings.engine };
	CLEANUP(buf_free) struct buf path = { 0 };

	buf_printf(&path, "%s%s", args->operands[1],
		   args->ends_in_slash && path_is_url(args->operands[1]) ? "/" : "");
	TRY(buf_check(&path, err));
	TRY(original_guard(&source, err));
	TRY(writer_new_for(path.data, flags, &settings, assets_audience(catalog), &writer, err));
	if (args_flag(args, "base"))
		TRY(ckptfs_writer_set_base(writer, args_flag(args, "base"), err));
	for (size_t i = 0; i < catalog->tensors.count; i++)
		TRY(writer_declare(writer, catalog->tensors.items[i], err));
	/* Each rank's tiles lie together, so that it reads one long range. */
	for (int64_t rank = -1; rank < split->ways; rank++)
		TRY(add_tiles(writer, catalog, split, rank, err));
	TRY(writer_add_values_and_assets(writer, catalog, err));
	writer->approve = original_approve;
	writer->approve_arg = &source;
	return ckptfs_writer_finish(writer, cli_bar_update, bar, err);
}

/* Of some objects in a torch.save file there is only a description, and no blob to copy. */
static int refuse_descriptions(const struct catalog *catalog, struct ckptfs_error *err)
{
	for (size_t i = 0; i < catalog->values.count; i++) {
		const struct value *value = catalog->values.items[i];

		if (value->kind == VALUE_DESCRIBED)
			return error_set(
				err, ENOTSUP,
				"%s: value '%s': a pack cannot keep this object whole, as when "
				"it has tensors inside; exclude it to pack the rest",
				catalog->path, value->name);
	}
	return 0;
}

static int run(const struct args *args, struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;
	CLEANUP(split_free) struct split split = { 0 };
	struct cli_bar bar;
	int rc;

	TRY(recipe_open(args->operands[0], args->options, &catalog, err));
	TRY(split_parse(&split, args, catalog, err));
	share_cuts(&split, catalog);
	TRY(refuse_own_source(catalog, args->operands[1], err));
	TRY(refuse_descriptions(catalog, err));
	cli_bar_begin(&bar, "packing");
	rc = write_pack(args, catalog, &split, &bar, err);
	cli_bar_end(&bar);
	if (rc == 0)
		cli_report_assets(catalog);
	return rc;
}

const struct command command_pack = {
	.name = "pack",
	.operands = "SOURCE FILE",
	.summary = "write a checkpoint as a checksummed pack",
	.details =
		"Writes the tensors, values and assets of SOURCE as a pack. FILE appears only when\n"
		"it is complete and synced. With --ways and --split, tensors are tiled for the\n"
		"ranks that will read them; any other split still loads. With --base, FILE is a\n"
		"delta: it is compressed, stores only what differs, and needs BASE to be read.",
	.min_operands = 2,
	.max_operands = 2,
	.takes = TAKES_OPTIONS,
	.flags = (const struct flag[]){ { "compress", 0, NULL, "compress losslessly" },
					{ "base", 0, "BASE",
					  "store only the differences from this checkpoint" },
					SPLIT_FLAGS,
					{ 0 } },
	.run = run,
};
