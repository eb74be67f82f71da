/* manifest.json, with one line for each tensor and value. */
#include "format/pack/delta.h"
#include "view/names.h"
#include "view/summary.h"
#include "view/terms.h"
#include "view/view.h"

static void add_string(struct buf *out, const char *before, const char *text)
{
	buf_puts(out, before);
	buf_add_json(out, text, strlen(text));
}

static void add_number(struct buf *out, const char *before, uint64_t number)
{
	buf_puts(out, before);
	add_terms(out, 1, &(int64_t){ (int64_t)number }, "");
}

static void add_list(struct buf *out, const char *before, int count, const int64_t *terms)
{
	buf_puts(out, before);
	buf_puts(out, "[");
	add_terms(out, count, terms, ", ");
	buf_puts(out, "]");
}

/* JSON cannot spell a name that is not UTF-8, so its file name stands in. */
static void add_name(struct buf *out, const char *name, size_t len, const char *file)
{
	if (utf8_is_valid(name, len))
		buf_add_json(out, name, len);
	else
		add_string(out, "", file);
}

static void add_chunk(struct buf *out, const struct tensor *tensor, const struct chunk *chunk)
{
	add_list(out, "{\"offsets\": ", tensor->ndim, chunk->start);
	add_list(out, ", \"sizes\": ", tensor->ndim, chunk->size);
	buf_puts(out, ", \"file\": \"");
	box_format(out, tensor->ndim, chunk->start, chunk->size);
	add_string(out, "\", \"origin\": ", chunk->origin);
	buf_puts(out, "}");
}

static void add_tensor(struct buf *out, const struct tensor *tensor)
{
	struct entry_name file = tensor_file_name(tensor);
	const struct tensor *tie = tensor->tied_to;

	add_name(out, tensor->name, tensor->name_len, file.text);
	add_number(out, ": {\"id\": ", tensor->index);
	add_string(out, ", \"dtype\": ", dtypes[tensor->dtype].name);
	add_list(out, ", \"shape\": ", tensor->ndim, tensor->shape);
	add_number(out, ", \"nbytes\": ", tensor_bytes(tensor));
	add_string(out, ", \"file\": ", file.text);
	if (tie != tensor) {
		buf_puts(out, ", \"tied_to\": ");
		add_name(out, tie->name, tie->name_len, tensor_file_name(tie).text);
	}
	if (tensor->has_holes)
		buf_puts(out, ", \"incomplete\": true");
	buf_puts(out, ", \"chunks\": [");
	for (size_t i = 0; i < tensor->chunks.count; i++) {
		buf_puts(out, i ? ", " : "");
		add_chunk(out, tensor, &tensor->chunks.items[i]);
	}
	buf_puts(out, "]}");
}

static void add_value(struct buf *out, const struct value *value)
{
	struct entry_name file = value_file_name(value);

	add_name(out, value->name, value->name_len, file.text);
	add_string(out, ": {\"file\": ", file.text);
	buf_printf(out, ", \"blob\": %s}", bytes_exist(&value->blob) ? "true" : "false");
}

/* Of a delta: each checkpoint of its chain, from itself down. */
static void add_chain(struct buf *out, const struct catalog *catalog)
{
	buf_puts(out, ",\n  \"chain\": [");
	for (const struct catalog *link = catalog; link; link = delta_base(link)) {
		add_string(out, link == catalog ? "\n    {\"path\": " : ",\n    {\"path\": ",
			   link->path);
		add_string(out, ", \"format\": ", link->format);
		add_number(out, ", \"file_bytes\": ", delta_own_bytes(link));
		if (delta_base(link))
			buf_printf(out, ", \"changed\": %.6f", delta_share_changed(link));
		buf_puts(out, "}");
	}
	buf_puts(out, "\n  ]");
}

void manifest_print(const struct catalog *catalog, struct buf *out)
{
	add_string(out, "{\n  \"format\": ", catalog->format);
	add_number(out, ",\n  \"generation\": ",
		   catalog->mount_generation ? catalog->mount_generation : catalog->generation);
	if (delta_base(catalog))
		add_chain(out, catalog);
	buf_puts(out, ",\n  \"tensors\": {");
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		buf_puts(out, i ? ",\n    " : "\n    ");
		add_tensor(out, catalog->tensors.items[i]);
	}
	buf_puts(out, "\n  },\n  \"values\": {");
	for (size_t i = 0; i < catalog->values.count; i++) {
		buf_puts(out, i ? ",\n    " : "\n    ");
		add_value(out, catalog->values.items[i]);
	}
	buf_puts(out, "\n  },\n  \"assets\": [");
	for (size_t i = 0; i < catalog->assets.count; i++)
		add_string(out, i ? ", " : "", catalog->assets.items[i]->name);
	buf_puts(out, "]\n}\n");
}

int view_manifest(const struct catalog *catalog, struct view **out, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf text = { 0 };

	manifest_print(catalog, &text);
	return view_text(&text, out, err);
}
