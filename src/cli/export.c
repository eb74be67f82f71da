/* ckptfs export: writes the safetensors/ view, or one in DCP's format, to a folder. */
#include "base/memory.h"
#include "cli/assets.h"
#include "cli/bar.h"
#include "cli/command.h"
#include "cli/original.h"
#include "client/checkpoint.h"
#include "format/model/assets.h"
#include "view/dcp.h"
#include "write/output.h"

/* One transfer reads a batch, so a transposed or compressed chunk is passed over few times. */
#define BATCH_SIZE (64 * MIB)
#define FAR_BATCH_SIZE (256 * MIB)
#define DEFAULT_CACHE (256 * MIB) /* for a transposed chunk that the page cache does not hold */
#define WRITE_SIZE (4 * MIB)
#define WRITERS 4

struct exporter {
	struct engine *engine;
	struct original source;
	struct view_folder folder;
	const char *path;
	struct audience readers; /* of the assets, and so of each file */
	uint64_t batch_size;
	uint8_t *batches; /* two: one is read while the other is written */
};

/* Writes the batch from `begin` to `middle`, and reads that from there to `end`. */
struct round {
	const struct exporter *exporter;
	const struct view *view;
	const struct output *output;
	struct progress *progress;
	uint64_t begin, middle, end;
	uint64_t write_size;
};

/* The first step is the read. */
static int round_step(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct round *round = arg;
	uint64_t offset = index ? round->begin + (index - 1) * round->write_size : round->middle;
	uint64_t length = MIN(round->write_size, round->middle - offset);
	uint64_t padded = round->output->sequential ? length : round_up(length, IO_ALIGN);
	uint8_t *data = round->exporter->batches + offset % (2 * round->exporter->batch_size);

	if (!index)
		return view_read_next(round->view, round->exporter->engine, data, offset,
				      round->end - offset, err);
	memset(data + length, 0, padded - length);
	TRY(output_write(round->output, data, padded, offset, err));
	round->progress->done += length;
	return 0;
}

static int write_file(const struct exporter *exporter, const struct view_file *file,
		      const struct output *folder, struct progress *progress,
		      struct ckptfs_error *err)
{
	CLEANUP(output_close) struct output output = { 0 };
	struct round round = { exporter, file->view, &output, .progress = progress };
	const struct engine *engine = exporter->engine;
	uint64_t size;

	if (!file->view)
		return output_add_subfolder(folder, file->name, err);
	size = view_size(file->view);
	TRY(output_open_in(&output, folder, file->name, engine->settings.io != IO_BUFFERED,
			   exporter->readers, err));
	TRY(output_reserve(&output, round_up(size, IO_ALIGN), err));
	round.write_size = output.sequential ? exporter->batch_size : WRITE_SIZE;
	for (; round.begin < size; round.begin = round.middle, round.middle = round.end) {
		round.end = MIN(round.middle + exporter->batch_size, size);
		TRY(workers_for(engine->workers,
				1 + div_up(round.middle - round.begin, round.write_size),
				1 + WRITERS, round_step, &round, progress, err));
	}
	return output_publish(&output, size, err);
}

static int write_folder(void *arg, struct progress *progress, struct ckptfs_error *err)
{
	struct exporter *exporter = arg;
	const struct view_file *files = exporter->folder.files.items;
	CLEANUP(output_close) struct output output = { 0 };

	for (size_t i = 0; i < exporter->folder.files.count; i++)
		progress->total += files[i].view ? view_size(files[i].view) : 0;
	TRY(output_open_folder(&output, exporter->path, err));
	for (size_t i = 0; i < exporter->folder.files.count; i++)
		TRY(write_file(exporter, &files[i], &output, progress, err));
	TRY(original_approve(&exporter->source, progress, err));
	TRY(progress_check(progress, err));
	return output_publish(&output, 0, err);
}

static int run_export(const struct args *args, struct ckptfs_error *err)
{
	CLEANUP(ckptfs_closep) struct ckptfs *ckpt = NULL;
	AUTO_FREE uint8_t *batches = NULL;
	CLEANUP(arena_free) struct arena arena = { 0 };
	struct exporter exporter = { .path = args->operands[1] };
	const char *format = args_flag(args, "format") ?: "safetensors";
	bool as_dcp = !strcmp(format, "dcp");
	int rc;

	if (!as_dcp && strcmp(format, "safetensors") != 0)
		return error_set(err, EINVAL, "--format: '%s' is neither safetensors nor dcp",
				 format);
	if (!args->options->engine.cache_given)
		args->options->engine.cache = DEFAULT_CACHE;
	args->options->engine.cache_given = true;
	if (!args->options->recipe && !as_dcp)
		TRY(ckptfs_options_set(args->options, "recipe", "auto", err));
	TRY(ckptfs_open(args->operands[0], args->options, &ckpt, err));
	TRY(checkpoint_engine(ckpt, &exporter.engine, err));
	exporter.batch_size = catalog_is_far(ckpt->catalog) ? FAR_BATCH_SIZE : BATCH_SIZE;
	exporter.batches = batches = alloc_for_io(2 * exporter.batch_size);
	if (!batches)
		return error_no_memory(err);
	exporter.source = (struct original){ ckpt->catalog, &args->options->engine };
	TRY(original_refuse_rank_weights(ckpt->catalog, err));
	TRY(original_guard(&exporter.source, err));
	rc = as_dcp ? view_dcp(exporter.engine, ckpt->catalog, &arena, &exporter.folder, err) :
		      view_safetensors(ckpt->catalog, &ckpt->catalog->tensors, &exporter.folder,
				       err);
	exporter.readers = assets_audience(ckpt->catalog);
	if (rc == 0)
		rc = cli_run_task("exporting", write_folder, &exporter, err);
	view_folder_free(&exporter.folder);
	TRY(rc);
	if (ckpt->catalog->recipe)
		fprintf(stderr, "ckptfs: took the model alone, by the %s recipe\n",
			ckpt->catalog->recipe);
	cli_report_assets(ckpt->catalog);
	return 0;
}

const struct command command_export = {
	.name = "export",
	.operands = "SOURCE DIR",
	.summary = "write a checkpoint as a Hugging Face model folder, or for dcp.load",
	.details =
		"Writes safetensors shards, their index, and the model's config and tokenizer.\n"
		"With --format dcp it writes every tensor and value, and takes no recipe unasked.\n"
		"DIR must be new or empty, and appears only when it is complete.",
	.min_operands = 2,
	.max_operands = 2,
	.takes = TAKES_OPTIONS,
	.flags = (const struct flag[]){ { "format", 0, "NAME", "safetensors (the default) or dcp" },
					{ 0 } },
	.run = run_export,
};
