#include "format/deepspeed/save.h"

#include "catalog/nesting.h"
#include "format/compare.h"
#include "format/faults.h"
#include "format/torch/entries.h"

void save_free(struct save *save)
{
	for (size_t i = 0; i < save->groups.count; i++)
		free(save->groups.items[i].parameters.items);
	free(save->groups.items);
	free(save->frozen.parameters.items);
	step_files_free(&save->files);
	torch_file_free(&save->model);
	table_free(&save->left_out);
	buf_free(&save->name);
	buf_free(&save->nesting);
}

static int read_one(struct catalog *catalog, const struct shard *shard, struct ckptfs_error *err)
{
	struct source source = source_of_file(&shard->file->file, shard->io);
	CLEANUP(torch_file_free) struct torch_file file = { 0 };
	struct save *save = catalog->state;

	TRY(torch_file_read(&file, &source, err));
	torch_file_prefetch(&file);
	TRY(save->read(save, &(struct opened){ shard->file, &file }));
	save->turn++;
	return 0;
}

int save_read_each(struct save *save, const struct string_list *names, save_reader *read)
{
	int rc;

	save->read = read;
	save->turn = 0;
	save->catalog->state = save;
	rc = shards_scan(save->catalog, names, read_one, save->err);
	save->catalog->state = NULL;
	return rc;
}

static int decode_vector(const struct torch_file *file, pickle_ref ref, struct vector *out,
			 struct ckptfs_error *err)
{
	struct torch_tensor *tensor = &out->tensor;
	uint64_t bytes;

	if (!torch_is_tensor(&file->pickle, ref))
		return error_set(err, EBADMSG, "it is missing");
	TRY(torch_tensor_decode(&file->pickle, ref, tensor, err));
	TRY(torch_file_locate(file, tensor, &out->extent, err));
	if (dtypes[tensor->dtype].cell_values > 1)
		return error_set(err, ENOTSUP, "packed values are not supported");
	bytes = dtypes[tensor->dtype].cell_size;
	for (int d = tensor->ndim - 1; d >= 0; d--) {
		if (bytes && tensor->shape[d] > 1 && (uint64_t)tensor->strides[d] != bytes)
			return error_set(err, ENOTSUP, "it is not contiguous");
		if (__builtin_mul_overflow(bytes, (uint64_t)tensor->shape[d], &bytes))
			return error_set(err, EBADMSG, "its size overflows");
	}
	out->count = bytes ? box_volume(tensor->ndim, tensor->shape) : 0;
	return bytes > out->extent.room ? error_set(err, EBADMSG, "it reaches past its storage") :
					  0;
}

int vector_find(struct save *save, const struct opened *from, pickle_ref ref, const char *what,
		struct vector *out)
{
	*out = (struct vector){ .store = &from->entry->store };
	return blame_entry(save->err, decode_vector(from->file, ref, out, save->err),
			   from->entry->file.path, "tensor", what);
}

int save_name(struct save *save, const char *name, const char *state)
{
	const char *keys[] = { state ? "optimizer" : "module", name, state, NULL };

	save->name.len = save->nesting.len = 0;
	for (const char **key = keys; *key; key++) {
		buf_puts(&save->name, key == keys ? "" : ".");
		buf_puts(&save->name, *key);
		nesting_add_step(&save->nesting, STEP_STRING, NULL, *key, strlen(*key));
	}
	return buf_check(&save->name, save->err) ?: buf_check(&save->nesting, save->err);
}

int save_keep_nesting(struct save *save, const char **out)
{
	return catalog_keep_nesting(save->catalog, save->nesting.data, save->nesting.len, out,
				    save->err);
}

int save_tensor(struct save *save, const struct parameter *parameter, const char *state,
		const struct vector *like, struct tensor **out)
{
	const char *where = like->store->file->path;

	TRY(save_name(save, parameter->name, state));
	*out = catalog_tensor(save->catalog, save->name.data, save->name.len);
	if (*out && !tensor_is_like(*out, like->tensor.dtype, parameter->ndim, parameter->shape))
		return tensor_error(save->err, EBADMSG, where, *out,
				    "its parts disagree on its dtype or shape");
	if (*out)
		return 0;
	TRY(catalog_add_tensor(save->catalog, where, save->name.data, save->name.len,
			       like->tensor.dtype, parameter->ndim, parameter->shape, out,
			       save->err));
	return save_keep_nesting(save, &(*out)->nesting);
}

/* A run that begins or ends inside a row is several boxes. */
int save_place(struct save *save, struct tensor *tensor, uint64_t to, const struct vector *vector,
	       uint64_t from, uint64_t count)
{
	struct box whole, part;

	box_set(&whole, tensor->ndim, NULL, tensor->shape);
	for (uint64_t done = 0, volume; done < count; done += volume) {
		struct chunk *chunk;
		struct item item;

		volume = box_part(&whole, to + done, count - done, &part);
		item = (struct item){ vector->store,
				      vector->extent.offset +
					      dtype_bytes(tensor->stored, from + done),
				      dtype_bytes(tensor->stored, volume), vector->extent.crc };
		TRY(catalog_add_chunk(save->catalog, tensor, part.start, part.size, &item, &chunk,
				      save->err));
		TRY(chunk_place(tensor, chunk, item.store, item.offset, item.length, NULL,
				vector->extent.fixups, save->err));
	}
	return 0;
}

static int add_number(struct save *save, const char *where, int64_t number)
{
	CLEANUP(buf_free) struct buf text = { 0 };
	struct value *value;

	buf_printf(&text, "%" PRId64, number);
	TRY(buf_check(&text, save->err));
	TRY(catalog_add_value(save->catalog, where, save->name.data, save->name.len, &value,
			      save->err));
	value->kind = VALUE_JSON;
	value->text.literal = arena_copy(&save->catalog->arena, text.data, text.len);
	value->text.size = text.len;
	return value->text.literal ? save_keep_nesting(save, &value->nesting) :
				     error_no_memory(save->err);
}

int save_add_whole(struct save *save, const char *name, const char *state,
		   const struct opened *from, pickle_ref ref)
{
	struct parameter own = { .name = name };
	struct tensor *tensor;
	struct vector vector;
	int64_t number;

	if (pickle_int(&from->file->pickle, ref, &number))
		return save_name(save, name, state) ?:
			       add_number(save, from->entry->file.path, number);
	TRY(vector_find(save, from, ref, state, &vector));
	own.ndim = vector.tensor.ndim;
	memcpy(own.shape, vector.tensor.shape, sizeof(own.shape));
	TRY(save_tensor(save, &own, state, &vector, &tensor));
	return save_place(save, tensor, 0, &vector, 0, vector.count);
}

int save_add_settings(struct save *save, const struct opened *from, pickle_ref param_groups)
{
	struct torch_part part = { from->entry, from->file, param_groups, "optimizer.param_groups",
				   .nesting = "ss" };

	return param_groups ? torch_add_part(save->catalog, &part, save->err) : 0;
}
