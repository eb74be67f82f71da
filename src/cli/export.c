/* ckptfs export: writes the safetensors/ view to a folder. */
#include "cli/cli.h"
#include "client/checkpoint.h"
#include "view/view.h"
#include "write/output.h"

/* Each thread holds a slot, and the engine a few more for it. */
#define WRITERS 8

struct export
{
	struct engine *engine;
	struct view_folder folder;
	const char *path;
};

struct file_copy {
	struct engine *engine;
	const struct view *view;
	const struct output *output;
	struct progress *progress;
};

static int copy_block(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct file_copy *copy = arg;
	uint64_t offset = index * SLOT_SIZE;
	uint64_t length = MIN(SLOT_SIZE, view_size(copy->view) - offset);
	uint64_t padded = round_up(length, IO_ALIGN);
	struct slot *slot = pool_borrow(copy->engine->pool, -1);
	int rc;

	if (!slot)
		return error_no_memory(err);
	memset(slot_data(slot) + length, 0, padded - length);
	rc = view_read(copy->view, copy->engine, KEEP_NOTHING, slot_data(slot), offset, length,
		       err);
	if (rc == 0)
		rc = output_write(copy->output, slot_data(slot), padded, offset, err);
	pool_release(copy->engine->pool, slot);
	copy->progress->done += length;
	return rc;
}

static int write_file(struct engine *engine, const struct view_file *file, const char *folder,
		      struct progress *progress, struct ckptfs_error *err)
{
	CLEANUP(output_close) struct output output = { 0 };
	CLEANUP(buf_free) struct buf path = { 0 };
	struct file_copy copy = { engine, file->view, &output, progress };
	uint64_t size = view_size(file->view);

	buf_printf(&path, "%s/%s", folder, file->name);
	TRY(buf_check(&path, err));
	TRY(output_open(&output, path.data, engine->settings.io != IO_BUFFERED, err));
	TRY(output_reserve(&output, round_up(size, IO_ALIGN), err));
	TRY(workers_for(engine->workers, div_up(size, SLOT_SIZE), WRITERS, copy_block, &copy,
			progress, err));
	return output_publish(&output, size, err);
}

static int write_folder(void *arg, struct progress *progress, struct ckptfs_error *err)
{
	const struct export *export = arg;
	const struct view_file *files = export->folder.files.items;
	CLEANUP(output_close) struct output output = { 0 };

	for (size_t i = 0; i < export->folder.files.count; i++)
		progress->total += view_size(files[i].view);
	TRY(output_open_folder(&output, export->path, err));
	for (size_t i = 0; i < export->folder.files.count; i++)
		TRY(write_file(export->engine, &files[i], output.temp, progress, err));
	TRY(progress_check(progress, err));
	return output_publish(&output, 0, err);
}

static int run_export(const struct args *args, struct ckptfs_error *err)
{
	CLEANUP(ckptfs_closep) struct ckptfs *ckpt = NULL;
	struct export export = { .path = args->operands[1] };
	int rc;

	TRY(ckptfs_open(args->operands[0], args->options, &ckpt, err));
	TRY(checkpoint_engine(ckpt, &export.engine, err));
	TRY(view_safetensors(ckpt->catalog, &export.folder, err));
	rc = cli_run_task("exporting", write_folder, &export, err);
	view_folder_free(&export.folder);
	return rc;
}

const struct command command_export = {
	.name = "export",
	.operands = "SOURCE DIR",
	.summary = "write a checkpoint as a Hugging Face model folder",
	.details = "Writes safetensors shards, their index, and the model's config and tokenizer.\n"
		   "DIR must be new or empty, and appears only when it is complete.",
	.min_operands = 2,
	.max_operands = 2,
	.takes = TAKES_OPTIONS,
	.run = run_export,
};
