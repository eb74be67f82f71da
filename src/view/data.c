/* The file through which the library reads a mount. format/mount.h has the layout. */
#include "catalog/nesting.h"
#include "view/segments.h"
#include "view/view.h"

struct writer {
	struct view *view;
	uint64_t *offsets;    /* by tensor */
	struct table origins; /* from a name to its number plus 1 */
};

static void writer_free(struct writer *writer)
{
	view_free(writer->view);
	free(writer->offsets);
	table_free(&writer->origins);
}

static void put_number(struct view *view, uint64_t number)
{
	uint8_t bytes[10];
	size_t len = 0;

	for (; number >= 0x80; number >>= 7)
		bytes[len++] = (uint8_t)(number | 0x80);
	bytes[len++] = (uint8_t)number;
	buf_add(&view->head, bytes, len);
}

static void put_string(struct view *view, const char *text, size_t len)
{
	put_number(view, len);
	buf_add(&view->head, text, len);
}

static int put_origin(struct writer *writer, const char *origin, struct ckptfs_error *err)
{
	size_t len = strlen(origin), count = writer->origins.count;
	uintptr_t known = (uintptr_t)table_get(&writer->origins, origin, len);

	put_number(writer->view, known ? known - 1 : count);
	if (known)
		return 0;
	put_string(writer->view, origin, len);
	if (table_put(&writer->origins, origin, len, (void *)(count + 1)))
		return error_no_memory(err);
	return 0;
}

static int put_chunk(struct writer *writer, const struct tensor *tensor, const struct chunk *chunk,
		     struct ckptfs_error *err)
{
	uint64_t size = dtype_bytes(tensor->dtype, box_volume(tensor->ndim, chunk->size));
	struct view *view = writer->view;

	for (int d = 0; d < tensor->ndim; d++) {
		put_number(view, (uint64_t)chunk->start[d]);
		put_number(view, (uint64_t)chunk->size[d]);
	}
	TRY(put_origin(writer, chunk->origin, err));
	if (tensor->tied_to != tensor)
		return 0;
	view->body_size = mount_chunk_offset(view->body_size, size);
	return view_add_box(view, tensor, chunk->start, chunk->size, err);
}

static int put_tensor(struct writer *writer, const struct tensor *tensor, struct ckptfs_error *err)
{
	struct view *view = writer->view;

	put_string(view, tensor->name, tensor->name_len);
	put_number(view, tensor->dtype);
	put_number(view, (uint64_t)tensor->ndim);
	for (int d = 0; d < tensor->ndim; d++)
		put_number(view, (uint64_t)tensor->shape[d]);
	writer->offsets[tensor->index] = view->body_size;
	put_number(view, writer->offsets[tensor->tied_to->index]);
	put_number(view, tensor->chunks.count);
	for (size_t i = 0; i < tensor->chunks.count; i++)
		TRY(put_chunk(writer, tensor, &tensor->chunks.items[i], err));
	return 0;
}

static int put_bytes(struct view *view, const struct bytes *bytes, struct ckptfs_error *err)
{
	if (!bytes_exist(bytes)) {
		put_number(view, 0);
		return 0;
	}
	put_number(view, bytes->size + 1);
	put_number(view, view->body_size);
	return view_add_bytes(view, bytes, err);
}

static int put_values_and_assets(struct view *view, const struct catalog *catalog,
				 struct ckptfs_error *err)
{
	/* Off the last tensor's page, so that its damage does not hide them. */
	view->body_size = round_up(view->body_size, IO_ALIGN);
	put_number(view, catalog->values.count);
	for (size_t i = 0; i < catalog->values.count; i++) {
		const struct value *value = catalog->values.items[i];

		put_string(view, value->name, value->name_len);
		TRY(put_bytes(view, &value->text, err));
		TRY(put_bytes(view, &value->blob, err));
	}
	put_number(view, catalog->assets.count);
	for (size_t i = 0; i < catalog->assets.count; i++) {
		const struct asset *asset = catalog->assets.items[i];

		put_string(view, asset->name, strlen(asset->name));
		TRY(put_bytes(view, &asset->bytes, err));
	}
	return 0;
}

int view_data(const struct catalog *catalog, struct view **out, struct ckptfs_error *err)
{
	CLEANUP(writer_free)
	struct writer writer = {
		.view = view_new(catalog, 0),
		.offsets = calloc(catalog->tensors.count + 1, sizeof(uint64_t)),
	};
	struct mount_header header = { MOUNT_DATA_VERSION, catalog->generation,
				       .is_far = catalog_is_far(catalog) };
	CLEANUP(buf_free) struct buf nestings = { 0 };
	struct view *view = writer.view;

	if (!view || !writer.offsets)
		return error_no_memory(err);
	view->no_read_ahead = true;
	buf_extend(&view->head, sizeof(header));
	put_string(view, catalog->format, strlen(catalog->format));
	put_number(view, catalog->tensors.count);
	for (size_t i = 0; i < catalog->tensors.count; i++)
		TRY(put_tensor(&writer, catalog->tensors.items[i], err));
	TRY(put_values_and_assets(view, catalog, err));
	nestings_put(&nestings, catalog);
	TRY(buf_check(&nestings, err));
	put_string(view, nestings.data ?: "", nestings.len);
	view_pad_head(view, '\0', IO_ALIGN);
	TRY(buf_check(&view->head, err));
	header.body = view->head.len;
	memcpy(view->head.data, &header, sizeof(header));
	*out = TAKE(writer.view);
	return 0;
}
