/* The file through which the library reads a mount. format/mount.h has the layout. */
#include "format/entries.h"
#include "view/segments.h"
#include "view/view.h"

struct writer {
	struct view *view;
	struct entry_writer index;
	uint64_t *offsets;    /* by tensor: where the bytes before its chunks end */
	struct table origins; /* from a name to its number plus 1 */
};

static void writer_free(struct writer *writer)
{
	view_free(writer->view);
	free(writer->offsets);
	table_free(&writer->origins);
}

static int put_origin(struct writer *writer, const char *origin, struct ckptfs_error *err)
{
	size_t len = strlen(origin), count = writer->origins.count;
	uintptr_t known = (uintptr_t)table_get(&writer->origins, origin, len);

	entries_put_count(writer->index, known ? known - 1 : count);
	if (known)
		return 0;
	entries_put_string(writer->index, origin, len);
	if (table_put(&writer->origins, origin, len, (void *)(count + 1)))
		return error_no_memory(err);
	return 0;
}

/* A large chunk starts on a page, so that reading it touches none of its predecessor's. */
static uint64_t chunk_offset(uint64_t previous_end, uint64_t size)
{
	return size >= 16 * IO_ALIGN ? round_up(previous_end, IO_ALIGN) : previous_end;
}

/* A tied tensor's chunks lie where those of the first one do. */
static int put_tensor(struct writer *writer, const struct tensor *tensor, struct ckptfs_error *err)
{
	struct view *view = writer->view;
	uint64_t end;

	writer->offsets[tensor->index] = view->body_size;
	end = writer->offsets[tensor->tied_to->index];
	entries_put_tensor(writer->index, tensor);
	for (size_t i = 0; i < tensor->chunks.count; i++) {
		const struct chunk *chunk = &tensor->chunks.items[i];
		uint64_t size = dtype_bytes(tensor->dtype, box_volume(tensor->ndim, chunk->size));
		uint64_t offset = chunk_offset(end, size);

		end = offset + size;
		entries_put_chunk(writer->index, tensor, chunk, offset);
		TRY(put_origin(writer, chunk->origin, err));
		if (tensor->tied_to != tensor)
			continue;
		view->body_size = offset;
		TRY(view_add_box(view, tensor, chunk->start, chunk->size, err));
	}
	return 0;
}

static int put_bytes(const struct writer *writer, const struct bytes *bytes,
		     struct ckptfs_error *err)
{
	entries_put_range(writer->index,
			  bytes_exist(bytes) ? writer->view->body_size : RANGE_ABSENT, bytes->size);
	return bytes_exist(bytes) ? view_add_bytes(writer->view, bytes, err) : 0;
}

static int put_values_and_assets(const struct writer *writer, const struct catalog *catalog,
				 struct ckptfs_error *err)
{
	/* Off the last tensor's page, so that its damage does not hide them. */
	writer->view->body_size = round_up(writer->view->body_size, IO_ALIGN);
	entries_put_count(writer->index, catalog->values.count);
	for (size_t i = 0; i < catalog->values.count; i++) {
		const struct value *value = catalog->values.items[i];

		entries_put_string(writer->index, value->name, value->name_len);
		TRY(put_bytes(writer, &value->text, err));
		TRY(put_bytes(writer, &value->blob, err));
	}
	entries_put_count(writer->index, catalog->assets.count);
	for (size_t i = 0; i < catalog->assets.count; i++) {
		const struct asset *asset = catalog->assets.items[i];

		entries_put_string(writer->index, asset->name, strlen(asset->name));
		TRY(put_bytes(writer, &asset->bytes, err));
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
	writer.index = (struct entry_writer){ &view->head, .is_compact = true };
	entries_put_string(writer.index, catalog->format, strlen(catalog->format));
	entries_put_count(writer.index, catalog->tensors.count);
	for (size_t i = 0; i < catalog->tensors.count; i++)
		TRY(put_tensor(&writer, catalog->tensors.items[i], err));
	TRY(put_values_and_assets(&writer, catalog, err));
	nestings_put(&nestings, catalog);
	TRY(buf_check(&nestings, err));
	entries_put_string(writer.index, nestings.data ?: "", nestings.len);
	view_pad_head(view, '\0', IO_ALIGN);
	TRY(buf_check(&view->head, err));
	header.body = view->head.len;
	memcpy(view->head.data, &header, sizeof(header));
	*out = TAKE(writer.view);
	return 0;
}
