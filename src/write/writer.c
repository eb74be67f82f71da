#include "write/writer.h"

#include "catalog/nesting.h"
#include "format/model/assets.h"
#include "format/pack/entries.h"
#include "write/base.h"
#include "write/snapshot.h"

#define SMALL_ALIGN 16 /* the largest cell */

/* What the catalog calls damage in a file is a bad request when it comes from our caller. */
static int as_request(int rc, struct ckptfs_error *err)
{
	if (rc == -EBADMSG && err)
		err->code = EINVAL;
	return rc == -EBADMSG ? -EINVAL : rc;
}

static int check_open(const struct ckptfs_writer *writer, struct ckptfs_error *err)
{
	if (writer->finished)
		return error_set(err, EINVAL, "%s: the writer has finished", writer->file.path);
	return 0;
}

int writer_close(struct ckptfs_writer *writer, struct ckptfs_error *err)
{
	TRY(check_open(writer, err));
	writer->finished = true;
	return 0;
}

/*
 * A frame of a compressed pack holds one dtype. A piece follows the last of its dtype if it has
 * room there, and otherwise begins a frame. The gaps that this leaves are not stored.
 */
static uint64_t find_place(const struct ckptfs_writer *writer, uint64_t size,
			   enum ckptfs_dtype dtype)
{
	uint64_t after = writer->compress ? writer->dtype_ends[dtype] : writer->end;
	uint64_t offset = round_up(after, size < IO_ALIGN ? SMALL_ALIGN : IO_ALIGN);

	if (after == writer->end || size <= round_up(after, PACK_FRAME_SIZE) - offset)
		return offset;
	return round_up(writer->end, PACK_FRAME_SIZE);
}

static int add_piece(struct ckptfs_writer *writer, const struct origin *origin, uint64_t size,
		     enum ckptfs_dtype dtype, uint64_t *offset, struct ckptfs_error *err)
{
	struct piece *piece;

	*offset = size ? find_place(writer, size, dtype) : 0;
	if (!size)
		return 0;
	if (size > PACK_MAX_DATA_SIZE - *offset)
		return error_set(err, EFBIG, "%s: one pack holds at most 8 TiB", writer->file.path);
	piece = ARRAY_PUSH(&writer->pieces);
	if (!piece)
		return error_no_memory(err);
	*piece = (struct piece){ *offset, size, dtype, *origin, NULL };
	writer->dtype_ends[dtype] = *offset + size;
	writer->end = MAX(writer->end, *offset + size);
	writer->bytes += size;
	return 0;
}

/* Finds the place of bytes that are stored already, or makes one. */
static int share_piece(struct ckptfs_writer *writer, const struct origin *origin, uint64_t size,
		       enum ckptfs_dtype dtype, uint64_t *offset, struct ckptfs_error *err)
{
	const struct tensor *tensor = origin->tensor;
	uint64_t identity[] = { (uintptr_t)(tensor ? tensor->tied_to : origin->data),
				origin->memory, origin->steady, size, tensor ? dtype : 0 };
	CLEANUP(buf_free) struct buf key = { 0 };
	struct arena *arena = &writer->contents->arena;
	uint64_t *known;
	void *kept;

	buf_add(&key, identity, sizeof(identity));
	if (tensor) {
		buf_add(&key, origin->start, tensor->ndim * sizeof(int64_t));
		buf_add(&key, origin->size, tensor->ndim * sizeof(int64_t));
	}
	TRY(buf_check(&key, err));
	known = table_get(&writer->stored, key.data, key.len);
	if (known) {
		*offset = *known;
		return 0;
	}
	TRY(add_piece(writer, origin, size, dtype, offset, err));
	kept = arena_copy(arena, key.data, key.len);
	known = arena_copy(arena, offset, sizeof(*offset));
	if (!kept || !known || table_put(&writer->stored, kept, key.len, known))
		return error_no_memory(err);
	return 0;
}

static int add_chunk(struct ckptfs_writer *writer, struct tensor *tensor, const int64_t *start,
		     const int64_t *size, struct origin origin, struct ckptfs_error *err)
{
	const struct item item = { .store = &writer->space };
	struct chunk *chunk;
	int rc;

	if (size && !box_fits(tensor->ndim, start, size, tensor->shape))
		return tensor_error(err, EINVAL, writer->file.path, tensor,
				    "a chunk lies outside its shape");
	TRY(catalog_add_chunk(writer->contents, tensor, start, size, &item, &chunk, err));
	if (!chunk)
		return 0;
	origin.start = origin.start ?: chunk->start;
	origin.size = origin.size ?: chunk->size;
	if (!origin.tensor && !origin.data)
		rc = tensor_error(err, EINVAL, writer->file.path, tensor, "its data is NULL");
	else
		rc = share_piece(writer, &origin,
				 dtype_bytes(tensor->dtype, box_volume(tensor->ndim, chunk->size)),
				 tensor->dtype, &chunk->item.offset, err);
	if (rc < 0)
		tensor->chunks.count--;
	return rc;
}

int writer_add_source(struct ckptfs_writer *writer, const struct ckptfs_source *source,
		      struct origin origin, struct ckptfs_error *err)
{
	struct tensor *tensor;

	TRY(check_open(writer, err));
	TRY(as_request(pack_declare_tensor(writer->contents, writer->file.path, source->name,
					   source->name_len, source->dtype, source->ndim,
					   source->shape, &tensor, err),
		       err));
	if (!source->start != !source->size || (unsigned)source->memory > CKPTFS_MEMORY_CUDA)
		return tensor_error(err, EINVAL, writer->file.path, tensor,
				    "it needs both start and size or neither, and a known memory");
	return add_chunk(writer, tensor, source->start, source->size, origin, err);
}

int ckptfs_writer_add_tensor(struct ckptfs_writer *writer, const struct ckptfs_source *source,
			     struct ckptfs_error *err)
{
	const struct origin origin = { .data = source->data, .memory = source->memory };

	return writer_add_source(writer, source, origin, err);
}

int ckptfs_writer_add_steady(struct ckptfs_writer *writer, const struct ckptfs_source *source,
			     struct ckptfs_error *err)
{
	const struct origin origin = { .data = source->data,
				       .memory = source->memory,
				       .steady = true };

	return writer_add_source(writer, source, origin, err);
}

static int copy_nesting(struct ckptfs_writer *writer, const char *nesting, const char **out,
			struct ckptfs_error *err)
{
	return catalog_keep_nesting(writer->contents, nesting, nesting ? strlen(nesting) : 0, out,
				    err);
}

int writer_declare(struct ckptfs_writer *writer, const struct tensor *tensor,
		   struct ckptfs_error *err)
{
	struct tensor *copy;

	TRY(catalog_add_tensor(writer->contents, writer->file.path, tensor->name, tensor->name_len,
			       tensor->dtype, tensor->ndim, tensor->shape, &copy, err));
	return copy_nesting(writer, tensor->nesting, &copy->nesting, err);
}

int writer_add_box(struct ckptfs_writer *writer, const struct catalog *catalog,
		   const struct tensor *tensor, const struct box *box, struct ckptfs_error *err)
{
	return add_chunk(writer, catalog_tensor(writer->contents, tensor->name, tensor->name_len),
			 box->start, box->size,
			 (struct origin){ .catalog = catalog, .tensor = tensor }, err);
}

/* Gives the offset and size by which the index names the bytes. */
static int add_bytes(struct ckptfs_writer *writer, const struct catalog *catalog,
		     const struct bytes *bytes, uint64_t range[2], struct ckptfs_error *err)
{
	struct origin origin = { .catalog = catalog, .tensor = bytes->stored };

	range[0] = RANGE_ABSENT;
	range[1] = bytes->size;
	if (!bytes_exist(bytes))
		return 0;
	if (bytes->literal) {
		origin.data = arena_copy(&writer->contents->arena, bytes->literal, bytes->size);
		if (!origin.data)
			return error_no_memory(err);
	}
	return add_piece(writer, &origin, range[1], CKPTFS_U8, &range[0], err);
}

static void add_entry(struct entry_list *list, const char *name, size_t len, const void *ranges,
		      size_t size)
{
	list->count++;
	pack_put_string(&list->entries, name, len);
	buf_add(&list->entries, ranges, size);
}

static int add_value(struct ckptfs_writer *writer, const struct catalog *catalog,
		     const struct value *value, struct ckptfs_error *err)
{
	uint64_t ranges[2][2];
	struct value *named;

	TRY(as_request(catalog_add_value(writer->contents, writer->file.path, value->name,
					 value->name_len, &named, err),
		       err));
	named->kind = value->kind;
	TRY(copy_nesting(writer, value->nesting, &named->nesting, err));
	TRY(add_bytes(writer, catalog, &value->text, ranges[0], err));
	TRY(add_bytes(writer, catalog, &value->blob, ranges[1], err));
	add_entry(&writer->values, value->name, value->name_len, ranges, sizeof(ranges));
	return 0;
}

int ckptfs_writer_add_value(struct ckptfs_writer *writer, const char *name, size_t name_len,
			    const char *text, const void *blob, size_t blob_len,
			    struct ckptfs_error *err)
{
	const struct value value = { .name = name,
				     .name_len = name_len,
				     .text = { .literal = text, .size = text ? strlen(text) : 0 },
				     .blob = { .literal = blob, .size = blob ? blob_len : 0 } };

	TRY(check_open(writer, err));
	if (!text && !blob)
		return error_set(err, EINVAL, "%s: value '%.*s' has neither text nor bytes",
				 writer->file.path, (int)name_len, name);
	return add_value(writer, NULL, &value, err);
}

int writer_add_values_and_assets(struct ckptfs_writer *writer, const struct catalog *catalog,
				 struct ckptfs_error *err)
{
	buf_add(&writer->contents->versions, catalog->versions.data ?: "", catalog->versions.len);
	TRY(buf_check(&writer->contents->versions, err));
	for (size_t i = 0; i < catalog->values.count; i++)
		TRY(add_value(writer, catalog, catalog->values.items[i], err));
	for (size_t i = 0; i < catalog->assets.count; i++) {
		const struct asset *asset = catalog->assets.items[i];
		uint64_t range[2];

		TRY(add_bytes(writer, catalog, &asset->bytes, range, err));
		if (strchr(asset->name, '/'))
			writer->has_subfolders = true;
		add_entry(&writer->assets, asset->name, strlen(asset->name), range, sizeof(range));
	}
	return 0;
}

int writer_check_tensors(struct catalog *contents, bool whole, bool replicas,
			 struct ckptfs_error *err)
{
	for (size_t i = 0; i < contents->tensors.count; i++) {
		struct tensor *tensor = contents->tensors.items[i];
		size_t given = tensor->chunks.count;

		TRY(as_request(tensor_seal(contents, tensor, err), err));
		/* Sealing takes a box given twice for a replica, but here the bytes may differ. */
		if (!replicas && tensor->chunks.count < given)
			return tensor_error(err, EINVAL, contents->path, tensor,
					    "it, or one of its chunks, was added twice");
		if (whole && tensor->has_holes)
			return tensor_error(err, EINVAL, contents->path, tensor,
					    "its chunks do not cover it");
	}
	return 0;
}

static int add_asset_folder(struct ckptfs_writer *writer, const char *folder,
			    struct ckptfs_error *err)
{
	TRY(catalog_new(folder, NULL, &writer->asset_files, err));
	TRY(assets_add_from(writer->asset_files, writer->asset_files, folder, err));
	TRY(catalog_seal(writer->asset_files, NULL, err));
	return writer_add_values_and_assets(writer, writer->asset_files, err);
}

int ckptfs_writer_new(const char *path, unsigned flags, const struct ckptfs_options *options,
		      struct ckptfs_writer **out, struct ckptfs_error *err)
{
	return writer_new_for(path, flags, options, AUDIENCE_ALL, out, err);
}

int writer_new_for(const char *path, unsigned flags, const struct ckptfs_options *options,
		   struct audience readers, struct ckptfs_writer **out, struct ckptfs_error *err)
{
	CLEANUP(ckptfs_writer_freep) struct ckptfs_writer *writer = calloc(1, sizeof(*writer));

	if (!writer)
		return error_no_memory(err);
	if (flags & ~(CKPTFS_WRITE_COMPRESS | CKPTFS_WRITE_SERIES))
		return error_set(err, EINVAL, "%s: unknown flags %#x", path, flags);
	writer->in_series = flags & CKPTFS_WRITE_SERIES;
	writer->compress = writer->in_series || flags & CKPTFS_WRITE_COMPRESS;
	if (options)
		writer->settings = options->engine;
	TRY(catalog_new(path, NULL, &writer->contents, err));
	writer->file.path = writer->contents->path;
	writer->space.file = &writer->file;
	if (options && options->assets) {
		TRY(add_asset_folder(writer, options->assets, err));
		readers = audience_meet(assets_audience(writer->asset_files), readers);
	}
	TRY(output_open_as(&writer->out, path, writer->settings.io != IO_BUFFERED,
			   audience_new_mode(readers, path), err));
	*out = TAKE(writer);
	return 0;
}

int ckptfs_writer_after_stream(struct ckptfs_writer *writer, int device, void *stream,
			       struct ckptfs_error *err)
{
	return caller_streams_add(&writer->streams, device, stream, err);
}

void ckptfs_writer_free(struct ckptfs_writer *writer)
{
	if (!writer)
		return;
	writer->task.progress.cancelled = true;
	if (writer->running)
		task_wait(&writer->task, NULL, NULL, NULL);
	snapshot_free(writer->snapshot);
	output_close(&writer->out);
	base_free(writer->base);
	recall_free(writer->recall);
	catalog_free(writer->contents);
	catalog_free(writer->asset_files);
	free(writer->streams.named.items);
	buf_free(&writer->values.entries);
	buf_free(&writer->assets.entries);
	table_free(&writer->stored);
	free(writer->pieces.items);
	free(writer);
}
