#include "view/dcp.h"

#include <stdio.h>
#include <zstd.h>

#include "format/dcp/draft.h"
#include "format/dcp/zstd_item.h"
#include "format/folder.h"
#include "format/torch/blob.h"
#include "format/torch/emit.h"
#include "view/folder.h"
#include "view/segments.h"

/* PyTorch reads a whole item into memory, however little of it a rank wants. */
#define CHUNK_SIZE (64 * MIB)
#define FILE_SIZE (4 * GIB) /* after which another begins */
#define SMALL_VALUE (4 * KIB)
#define MAX_VALUE_SIZE (2 * GIB) /* of one that has to be decompressed or pickled */

struct maker {
	struct engine *engine;
	const struct catalog *catalog;
	struct arena *arena;
	struct view_folder *folder;
	struct dcp_draft draft;
	struct ckptfs_error *err;
};

static void maker_free(struct maker *maker)
{
	dcp_draft_free(&maker->draft);
}

/* Gives the data file that the next item goes to, and that item's place but for its length. */
static int find_room(struct maker *maker, struct view **view, struct dcp_place *place)
{
	size_t count = maker->folder->files.count;
	struct view_file *file = count ? &maker->folder->files.items[count - 1] : NULL;
	char name[48];

	if (!file || view_size(file->view) >= FILE_SIZE) {
		snprintf(name, sizeof(name), "__0_%zu.distcp", count);
		TRY(view_folder_add(maker->folder, name, &file, maker->err));
		file->view = view_new(maker->catalog, 0);
		if (!file->view)
			return error_no_memory(maker->err);
	}
	*view = file->view;
	*place = (struct dcp_place){ .file = file->name, .offset = view_size(*view) };
	return 0;
}

static int add_literal(struct maker *maker, struct view *view, const struct buf *text)
{
	struct bytes bytes = { .size = text->len };

	TRY(buf_check(text, maker->err));
	bytes.literal = arena_copy(maker->arena, text->data, text->len);
	return bytes.literal ? view_add_bytes(view, &bytes, maker->err) :
			       error_no_memory(maker->err);
}

static int add_chunk(struct maker *maker, const struct tensor *tensor, const struct box *box)
{
	CLEANUP(buf_free) struct buf head = { 0 }, tail = { 0 };
	size_t terms = (size_t)tensor->ndim * sizeof(int64_t);
	const int64_t *start = arena_copy(maker->arena, box->start, terms);
	const int64_t *size = arena_copy(maker->arena, box->size, terms);
	struct dcp_place place;
	struct view *view;

	if (!start || !size)
		return error_no_memory(maker->err);
	TRY(find_room(maker, &view, &place));
	dcp_draft_wrapping(tensor, box, &head, &tail);
	TRY(add_literal(maker, view, &head));
	TRY(view_add_box(view, tensor, start, size, maker->err));
	TRY(add_literal(maker, view, &tail));
	place.length = view_size(view) - place.offset;
	dcp_draft_chunk(&maker->draft, tensor, box, place);
	return 0;
}

/* Cuts a box, which has one index in each dimension before `dim`, along that and later ones. */
static int add_chunks(struct maker *maker, const struct tensor *tensor, struct box box, int dim)
{
	uint64_t values = box_volume(tensor->ndim, box.size);
	uint64_t most = CHUNK_SIZE / dtypes[tensor->dtype].cell_size;
	int64_t step;

	if (values <= most)
		return add_chunk(maker, tensor, &box);
	step = (int64_t)MAX(most / (values / (uint64_t)tensor->shape[dim]), 1);
	for (; box.start[dim] < tensor->shape[dim]; box.start[dim] += step) {
		box.size[dim] = MIN(step, tensor->shape[dim] - box.start[dim]);
		TRY(add_chunks(maker, tensor, box, dim + 1));
	}
	return 0;
}

static int add_tensor(struct maker *maker, const struct tensor *tensor)
{
	struct box box;

	TRY(dcp_draft_check(maker->catalog->path, tensor, maker->err));
	TRY(view_folder_check_tensor(maker->catalog, tensor, maker->err));
	box_set(&box, tensor->ndim, NULL, tensor->shape);
	dcp_draft_begin_tensor(&maker->draft, tensor);
	TRY(add_chunks(maker, tensor, box, 0));
	dcp_draft_end_tensor(&maker->draft);
	return 0;
}

/* Appends at most so many bytes from the front. */
static int read_front(struct maker *maker, const struct bytes *bytes, uint64_t most,
		      struct buf *out)
{
	CLEANUP(view_freep) struct view *view = NULL;
	char *to = buf_extend(out, MIN(most, bytes->size));

	if (!to)
		return error_no_memory(maker->err);
	TRY(view_bytes(maker->catalog, bytes, &view, maker->err));
	return view_read(view, maker->engine, KEEP_NOTHING, to, 0, MIN(most, bytes->size),
			 maker->err);
}

DEFINE_CLEANUP(ZSTD_DCtx, ZSTD_freeDCtx)

static int decompress(struct maker *maker, const struct bytes *blob, struct buf *out)
{
	CLEANUP(ZSTD_freeDCtxp) ZSTD_DCtx *context = ZSTD_createDCtx();
	CLEANUP(buf_free) struct buf frame = { 0 };
	ZSTD_inBuffer in = { 0 };
	size_t wanted = 1;

	TRY(read_front(maker, blob, MAX_VALUE_SIZE, &frame));
	for (in = (ZSTD_inBuffer){ frame.data, frame.len, 0 }; wanted;) {
		ZSTD_outBuffer room = { buf_extend(out, MIB), MIB, 0 };

		if (!context || !room.dst)
			return error_no_memory(maker->err);
		wanted = ZSTD_decompressStream(context, &room, &in);
		out->len -= room.size - room.pos;
		if (ZSTD_isError(wanted) || (wanted && in.pos == in.size && room.pos < room.size))
			return error_set(maker->err, EBADMSG, "its zstd frame is damaged");
		if (out->len > MAX_VALUE_SIZE)
			return error_set(maker->err, EFBIG, "it is past the limit of 2 GiB");
	}
	return 0;
}

static int pickle_text_of(struct maker *maker, const struct value *value, struct buf *blob)
{
	CLEANUP(buf_free) struct buf text = { 0 }, pickle = { 0 };

	TRY(read_front(maker, &value->text, MAX_VALUE_SIZE, &text));
	emit(&pickle, OP_PROTO, 2, 1);
	if (value->kind == VALUE_DESCRIBED || !emit_json(&pickle, text.data, text.len))
		return error_set(maker->err, ENOTSUP,
				 "only a description of it is kept; exclude it to export the rest");
	emit_op(&pickle, OP_STOP);
	TRY(buf_check(&pickle, maker->err));
	return blob_of_pickle(pickle.data, pickle.len, blob, maker->err);
}

/* DCP leaves these out. With one, its planner would expect the names of PyTorch 2.3. */
static bool is_empty_dict(struct maker *maker, const struct value *value)
{
	CLEANUP(view_freep) struct view *view = NULL;
	CLEANUP(buf_free) struct buf text = { 0 };

	return strcmp(maker->catalog->format, "dcp") != 0 &&
	       MAX(value->text.size, value->blob.size) <= SMALL_VALUE &&
	       !view_value(maker->engine, maker->catalog, value, &view, NULL) &&
	       !view_read_all(view, maker->engine, &text, NULL) && !strcmp(text.data, "{}\n");
}

static int add_value(struct maker *maker, const struct value *value)
{
	CLEANUP(buf_free) struct buf front = { 0 }, made = { 0 };
	struct dcp_place place;
	struct view *view;

	if (!utf8_is_valid(value->name, value->name_len))
		return error_set(maker->err, ENOTSUP, "a name in DCP must be UTF-8");
	if (is_empty_dict(maker, value))
		return 0;
	if (value->kind == VALUE_JSON || !bytes_exist(&value->blob))
		TRY(pickle_text_of(maker, value, &made));
	else
		TRY(read_front(maker, &value->blob, 8, &front));
	if (front.len && zstd_is_frame((const uint8_t *)front.data, front.len))
		TRY(decompress(maker, &value->blob, &made));
	TRY(find_room(maker, &view, &place));
	TRY(made.data ? add_literal(maker, view, &made) :
			view_add_bytes(view, &value->blob, maker->err));
	place.length = view_size(view) - place.offset;
	dcp_draft_value(&maker->draft, value, place);
	return 0;
}

static int add_asset(struct maker *maker, const struct asset *asset)
{
	const char *name = asset->name;
	struct view_file *file;

	if (!strcmp(name, METADATA_ASSET) || has_suffix(name, ".distcp") ||
	    has_suffix(name, ".metadata"))
		return 0;
	TRY(view_folder_add_asset(maker->folder, maker->catalog, asset, &file, maker->err));
	return view_bytes(maker->catalog, &asset->bytes, &file->view, maker->err);
}

int view_dcp(struct engine *engine, const struct catalog *catalog, struct arena *arena,
	     struct view_folder *folder, struct ckptfs_error *err)
{
	CLEANUP(maker_free) struct maker maker = { engine, catalog, arena, folder, .err = err };
	CLEANUP(buf_free) struct buf metadata = { 0 };
	struct view_file *file;

	for (size_t i = 0; i < catalog->tensors.count; i++)
		TRY(add_tensor(&maker, catalog->tensors.items[i]));
	for (size_t i = 0; i < catalog->values.count; i++)
		TRY(error_prefix(err, add_value(&maker, catalog->values.items[i]), "%s: value '%s'",
				 catalog->path, catalog->values.items[i]->name));
	for (size_t i = 0; i < catalog->assets.count; i++)
		TRY(add_asset(&maker, catalog->assets.items[i]));
	dcp_draft_finish(&maker.draft, &metadata);
	TRY(view_folder_add(folder, ".metadata", &file, err));
	return view_text(&metadata, &file->view, err);
}
