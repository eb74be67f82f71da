/* ckptfs cat: a tensor's bytes, or a value's text. */
#include "base/memory.h"
#include "cli/command.h"
#include "cli/print.h"
#include "client/checkpoint.h"
#include "view/names.h"
#include "view/stream.h"
#include "view/suggest.h"

static int write_parts(void *err, const struct iovec *parts, int count)
{
	for (int i = 0; i < count; i++)
		if (fwrite(parts[i].iov_base, 1, parts[i].iov_len, stdout) < parts[i].iov_len)
			return error_set(err, errno, "standard output: %m");
	return 0;
}

static int cat_tensor(const struct catalog *catalog, struct engine *engine,
		      const struct tensor *tensor, const char *box_text, struct ckptfs_error *err)
{
	CLEANUP(view_freep) struct view *view = NULL;
	CLEANUP(view_stream_freep) struct view_stream *stream = NULL;
	struct box box;

	TRY(error_prefix(err, box_parse(&box, box_text, tensor->ndim, tensor->shape, err),
			 "%s: tensor '%s'", catalog->path, tensor->name));
	TRY(view_box(catalog, tensor, &box, &view, err));
	if (isatty(STDOUT_FILENO))
		return tensor_error(
			err, EINVAL, catalog->path, tensor,
			"its bytes would garble the terminal; send them to a file or a pipe");
	TRY(view_stream_new(view, engine, KEEP_NOTHING, &stream, err));
	for (uint64_t offset = 0; offset < view_size(view); offset += SLOT_SIZE)
		TRY(view_stream_read(stream, offset, SLOT_SIZE, write_parts, err, err));
	return 0;
}

static int cat_value(const struct catalog *catalog, struct engine *engine,
		     const struct value *value, struct ckptfs_error *err)
{
	CLEANUP(view_freep) struct view *view = NULL;
	CLEANUP(buf_free) struct buf text = { 0 }, shown = { 0 };

	TRY(view_value(engine, catalog, value, &view, err));
	TRY(view_read_all(view, engine, &text, err));
	if (!isatty(STDOUT_FILENO))
		return cli_print(&text, err);
	/* A value's text ends in a newline. */
	for (const char *line = text.data, *end; line < text.data + text.len; line = end + 1) {
		end = rawmemchr(line, '\n');
		buf_add_printable(&shown, line, (size_t)(end - line));
		buf_puts(&shown, "\n");
	}
	return cli_print(&shown, err);
}

static int run_cat(const struct args *args, struct ckptfs_error *err)
{
	CLEANUP(ckptfs_closep) struct ckptfs *ckpt = NULL;
	const char *name = args->operands[1], *box = args->count > 2 ? args->operands[2] : NULL;
	const struct catalog *catalog;
	const struct tensor *tensor;
	const struct value *value;
	struct engine *engine;

	/* Only a transposed chunk that the page cache does not hold is kept there. */
	if (!args->options->engine.cache_given)
		args->options->engine.cache = memory_status().available / 4;
	args->options->engine.cache_given = true;
	TRY(ckptfs_open(args->operands[0], args->options, &ckpt, err));
	TRY(checkpoint_engine(ckpt, &engine, err));
	catalog = ckpt->catalog;
	tensor = catalog_tensor(catalog, name, strlen(name));
	value = catalog_value(catalog, name, strlen(name));
	if (!tensor && !value) {
		tensor = tensor_by_file_name(catalog, name);
		value = value_by_file_name(catalog, name);
	}
	if (tensor)
		return cat_tensor(catalog, engine, tensor, box ? box : ":", err);
	if (!value)
		return no_such_entry(catalog, name, err);
	if (box)
		return error_set(err, EINVAL, "%s: '%s' is a value, so it takes no BOX",
				 catalog->path, name);
	return cat_value(catalog, engine, value, err);
}

const struct command command_cat = {
	.name = "cat",
	.operands = "SOURCE FQN [BOX]",
	.summary = "print a tensor's bytes, or a value's text",
	.details = "Prints a tensor's bytes, row-major and little-endian, or a value's text.\n"
		   "BOX picks a slice, with a term for each dimension: START:STOP, or KofN for\n"
		   "part K (from 0) of N. Examples: 0:1024,512:  and  :,1of4",
	.min_operands = 2,
	.max_operands = 3,
	.takes = TAKES_OPTIONS,
	.run = run_cat,
};
