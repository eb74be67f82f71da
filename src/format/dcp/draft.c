#include "format/dcp/draft.h"

#include "catalog/nesting.h"
#include "format/torch/emit.h"

#define METADATA_MODULE "torch.distributed.checkpoint.metadata"

int dcp_draft_check(const char *where, const struct tensor *tensor, struct ckptfs_error *err)
{
	const struct dtype *dtype = &dtypes[tensor->dtype];

	if (!utf8_is_valid(tensor->name, tensor->name_len))
		return tensor_error(err, ENOTSUP, where, tensor, "a name in DCP must be UTF-8");
	if (!dtype->torch_name ||
	    (dtype->cell_values > 1 &&
	     (!tensor->ndim || tensor->shape[tensor->ndim - 1] % dtype->cell_values)))
		return tensor_error(err, ENOTSUP, where, tensor,
				    "PyTorch cannot hold its %s values; exclude it", dtype->name);
	return 0;
}

/* PyTorch counts cells along the last dimension. */
static int64_t in_cells(const struct tensor *tensor, const int64_t *terms, int d)
{
	return cells_along(tensor->dtype, tensor->ndim, d, terms[d]);
}

static void emit_tuple(struct buf *out, const struct tensor *tensor, const int64_t *terms)
{
	emit_op(out, OP_MARK);
	for (int d = 0; d < tensor->ndim; d++)
		emit_int(out, in_cells(tensor, terms, d));
	emit_op(out, OP_TUPLE);
}

static void emit_size(struct buf *out, const char *field, const struct tensor *tensor,
		      const int64_t *terms)
{
	emit_string(out, field);
	emit_global(out, "torch", "Size");
	emit_tuple(out, tensor, terms);
	emit_op(out, OP_TUPLE1);
	emit_op(out, OP_REDUCE);
}

static void emit_strides(struct buf *out, const struct tensor *tensor, const int64_t *size)
{
	emit_op(out, OP_MARK);
	for (int d = 0; d < tensor->ndim; d++) {
		uint64_t stride = 1;

		for (int inner = d + 1; inner < tensor->ndim; inner++)
			stride *= (uint64_t)in_cells(tensor, size, inner);
		emit_int(out, (int64_t)stride);
	}
	emit_op(out, OP_TUPLE);
}

static void emit_tensor(struct buf *out, const struct tensor *tensor, const int64_t *size,
			uint64_t bytes)
{
	emit(out, OP_PROTO, 2, 1);
	emit_global(out, "torch._utils", "_rebuild_tensor_v3");
	emit_op(out, OP_MARK);
	emit_op(out, OP_MARK);
	emit_string(out, "storage");
	emit_global(out, "torch.storage", "UntypedStorage");
	emit_string(out, "0");
	emit_string(out, "cpu");
	emit_int(out, (int64_t)bytes);
	emit_op(out, OP_TUPLE);
	emit_op(out, OP_BINPERSID);
	emit_int(out, 0);
	emit_tuple(out, tensor, size);
	emit_strides(out, tensor, size);
	emit_op(out, OP_NEWFALSE);
	emit_global(out, "collections", "OrderedDict");
	emit_op(out, OP_EMPTY_TUPLE);
	emit_op(out, OP_REDUCE);
	emit_global(out, "torch", dtypes[tensor->dtype].torch_name);
	emit_op(out, OP_TUPLE);
	emit_op(out, OP_REDUCE);
	emit_op(out, OP_STOP);
}

void dcp_draft_wrapping(const struct tensor *tensor, const struct box *box, struct buf *head,
			struct buf *tail)
{
	uint64_t bytes = dtype_bytes(tensor->dtype, box_volume(tensor->ndim, box->size));
	CLEANUP(buf_free) struct buf pickle = { 0 };
	struct zip_draft zip = { 0 };

	emit_tensor(&pickle, tensor, box->size, bytes);
	head->failed |= pickle.failed;
	zip_emit_member(&zip, head, "archive/data.pkl", pickle.data, pickle.len);
	zip_emit_member(&zip, head, "archive/byteorder", "little", strlen("little"));
	zip_emit_member(&zip, head, "archive/data/0", NULL, bytes);
	zip_emit_member(&zip, tail, "archive/version", "3\n", 2);
	zip_emit_end(&zip, tail);
}

static void emit_new(struct buf *out, const char *module, const char *name)
{
	emit_global(out, module, name);
	emit_op(out, OP_EMPTY_TUPLE);
	emit_op(out, OP_NEWOBJ);
}

/* Its fields' names and values follow. */
static void begin_object(struct buf *out, const char *module, const char *name)
{
	emit_new(out, module, name);
	emit_op(out, OP_EMPTY_DICT);
	emit_op(out, OP_MARK);
}

static void end_object(struct buf *out)
{
	emit_op(out, OP_SETITEMS);
	emit_op(out, OP_BUILD);
}

/* To DCP, a number is a place in a list, and a dict's keys are strings. */
static void add_path(struct buf *out, const char *name, size_t len, const char *nesting)
{
	struct nesting_key keys[MAX_NESTING_KEYS];
	size_t count = nesting_split(nesting, name, len, keys);

	if (!count)
		return;
	emit_counted(out, OP_BINUNICODE, name, len);
	emit_op(out, OP_MARK);
	for (size_t i = 0; i < count; i++) {
		if (i && keys[i].place >= 0)
			emit_int(out, keys[i].place);
		else
			emit_counted(out, OP_BINUNICODE, keys[i].text, keys[i].len);
	}
	emit_op(out, OP_TUPLE);
}

/* `tensor` and `box` are NULL for a value. */
static void add_item(struct buf *out, const char *name, size_t len, const struct tensor *tensor,
		     const struct box *box, struct dcp_place place)
{
	begin_object(out, METADATA_MODULE, "MetadataIndex");
	emit_string(out, "fqn");
	emit_counted(out, OP_BINUNICODE, name, len);
	if (tensor)
		emit_size(out, "offset", tensor, box->start);
	end_object(out);
	begin_object(out, "torch.distributed.checkpoint.filesystem", "_StorageInfo");
	emit_string(out, "relative_path");
	emit_string(out, place.file);
	emit_string(out, "offset");
	emit_int(out, (int64_t)place.offset);
	emit_string(out, "length");
	emit_int(out, (int64_t)place.length);
	end_object(out);
}

/* The state that every release takes: dtype, layout, requires_grad, memory format, pinning. */
static void emit_properties(struct buf *out, enum ckptfs_dtype dtype)
{
	emit_new(out, METADATA_MODULE, "TensorProperties");
	emit_op(out, OP_MARK);
	emit_global(out, "torch", dtypes[dtype].torch_name);
	emit_global(out, "torch.serialization", "_get_layout");
	emit_string(out, "torch.strided");
	emit_op(out, OP_TUPLE1);
	emit_op(out, OP_REDUCE);
	emit_op(out, OP_NEWFALSE);
	emit_global(out, METADATA_MODULE, "_MEM_FORMAT_ENCODING");
	emit_int(out, 0);
	emit_op(out, OP_TUPLE1);
	emit_op(out, OP_REDUCE);
	emit_op(out, OP_NEWFALSE);
	emit_op(out, OP_TUPLE);
	emit_op(out, OP_BUILD);
}

void dcp_draft_begin_tensor(struct dcp_draft *draft, const struct tensor *tensor)
{
	struct buf *out = &draft->entries;

	add_path(&draft->paths, tensor->name, tensor->name_len, tensor->nesting);
	emit_counted(out, OP_BINUNICODE, tensor->name, tensor->name_len);
	begin_object(out, METADATA_MODULE, "TensorStorageMetadata");
	emit_string(out, "properties");
	emit_properties(out, tensor->dtype);
	emit_size(out, "size", tensor, tensor->shape);
	emit_string(out, "chunks");
	emit_op(out, OP_EMPTY_LIST);
}

void dcp_draft_chunk(struct dcp_draft *draft, const struct tensor *tensor, const struct box *box,
		     struct dcp_place place)
{
	begin_object(&draft->entries, METADATA_MODULE, "ChunkStorageMetadata");
	emit_size(&draft->entries, "offsets", tensor, box->start);
	emit_size(&draft->entries, "sizes", tensor, box->size);
	end_object(&draft->entries);
	emit_op(&draft->entries, OP_APPEND);
	add_item(&draft->items, tensor->name, tensor->name_len, tensor, box, place);
}

void dcp_draft_end_tensor(struct dcp_draft *draft)
{
	end_object(&draft->entries);
}

void dcp_draft_value(struct dcp_draft *draft, const struct value *value, struct dcp_place place)
{
	add_path(&draft->paths, value->name, value->name_len, value->nesting);
	emit_counted(&draft->entries, OP_BINUNICODE, value->name, value->name_len);
	emit_new(&draft->entries, METADATA_MODULE, "BytesStorageMetadata");
	add_item(&draft->items, value->name, value->name_len, NULL, NULL, place);
}

static void emit_dict(struct buf *out, const char *field, const struct buf *pairs)
{
	emit_string(out, field);
	emit_op(out, OP_EMPTY_DICT);
	emit_op(out, OP_MARK);
	if (pairs->len)
		buf_add(out, pairs->data, pairs->len);
	emit_op(out, OP_SETITEMS);
	out->failed |= pairs->failed;
}

void dcp_draft_finish(const struct dcp_draft *draft, struct buf *out)
{
	emit(out, OP_PROTO, 4, 1);
	begin_object(out, METADATA_MODULE, "Metadata");
	emit_dict(out, "state_dict_metadata", &draft->entries);
	emit_dict(out, "planner_data", &draft->paths);
	emit_dict(out, "storage_data", &draft->items);
	emit_string(out, "version");
	emit_string(out, "1.0.0");
	end_object(out);
	emit_op(out, OP_STOP);
}

void dcp_draft_free(struct dcp_draft *draft)
{
	buf_free(&draft->entries);
	buf_free(&draft->paths);
	buf_free(&draft->items);
}
