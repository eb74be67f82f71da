#include "format/torch_entries.h"

#include "format/dtensor.h"
#include "format/pickle_text.h"
#include "format/reader.h"
#include "format/torch_file.h"

/* An entry's place in the catalog is charged to the allowance as this many more bytes of name. */
#define ENTRY_COST 64

struct flattener {
	struct catalog *catalog;
	const struct shard *shard;
	const struct torch_file *file;
	const struct pickle *pickle;
	const char *where;
	bool merge;
	struct allowance allowance;
	struct buf name, text;
	struct ckptfs_error *err;
};

static void flattener_free(struct flattener *flat)
{
	buf_free(&flat->name);
	buf_free(&flat->text);
}

static int blame(const struct flattener *flat, int rc, const char *kind)
{
	return blame_entry(flat->err, rc, flat->where, kind, flat->name.data);
}

/* With `merge`, the tensor that an earlier rank gave this name. */
static int find_tensor(const struct flattener *flat, const struct torch_tensor *stored,
		       const int64_t *shape, struct tensor **out)
{
	*out = flat->merge ? catalog_tensor(flat->catalog, flat->name.data, flat->name.len) : NULL;
	if (!*out)
		return catalog_add_tensor(flat->catalog, flat->where, flat->name.data,
					  flat->name.len, stored->dtype, stored->ndim, shape, out,
					  flat->err);
	if (!tensor_is_like(*out, stored->dtype, stored->ndim, shape))
		return tensor_error(flat->err, EBADMSG, flat->where, *out,
				    "the ranks disagree on its dtype or shape");
	return 0;
}

/* An item's `kind` is the CRC of its storage. `part` is NULL for a plain tensor. */
static int add_chunk(const struct flattener *flat, const struct torch_tensor *stored,
		     const struct dtensor *part)
{
	const struct store *store = &flat->shard->file->store;
	struct torch_extent extent;
	struct tensor *tensor;
	struct chunk *chunk;
	struct item item;

	TRY(find_tensor(flat, stored, part ? part->shape : stored->shape, &tensor));
	TRY(blame(flat, torch_file_locate(flat->file, stored, &extent, flat->err), "tensor"));
	item = (struct item){ store, extent.offset, extent.room, extent.crc };
	/* A plain tensor that differs among ranks may be a shard, and nothing says of what. */
	if (!part && tensor->chunks.count && tensor->chunks.items[0].item.kind != item.kind)
		return tensor_error(flat->err, ENOTSUP, flat->where, tensor,
				    "it differs among the ranks, but is no DTensor");
	TRY(catalog_add_chunk(flat->catalog, tensor, part ? part->start : NULL,
			      part ? part->size : NULL, &item, &chunk, flat->err));
	return chunk ? chunk_place(tensor, chunk, store, extent.offset, extent.room,
				   stored->strides, extent.fixups, flat->err) :
		       0;
}

static int add_tensor(const struct flattener *flat, pickle_ref ref)
{
	bool is_part = torch_is_dtensor(flat->pickle, ref);
	struct torch_tensor stored;
	struct ckptfs_error fault;
	struct dtensor part;

	if ((is_part ? dtensor_decode(flat->pickle, ref, &part, &stored, &fault) :
		       torch_tensor_decode(flat->pickle, ref, &stored, &fault)) < 0)
		return unsupported_add(flat->catalog, flat->where, flat->name.data, flat->name.len,
				       &fault, flat->err);
	return add_chunk(flat, &stored, is_part ? &part : NULL);
}

static int add_value(struct flattener *flat, pickle_ref ref)
{
	struct value *value;

	if (flat->merge && catalog_value(flat->catalog, flat->name.data, flat->name.len))
		return 0;
	flat->text.len = 0;
	TRY(blame(flat, pickle_text(flat->pickle, ref, &flat->allowance, &flat->text, flat->err),
		  "value"));
	TRY(catalog_add_value(flat->catalog, flat->where, flat->name.data, flat->name.len, &value,
			      flat->err));
	value->text.literal = arena_copy(&flat->catalog->arena, flat->text.data, flat->text.len);
	value->text.size = flat->text.len;
	return value->text.literal ? 0 : error_no_memory(flat->err);
}

/* A subclass of dict or list keeps its items apart from its attributes. */
static pickle_ref content_of(const struct pickle *pickle, pickle_ref ref)
{
	return pickle_part(pickle, ref, PICKLE_CONTENT) ?: ref;
}

/*
 * 1 if a container has a tensor anywhere inside, or if `dicts_count` and it is a dict or reaches
 * one through lists alone. Any other is one value. This gives the names that DCP gives.
 */
static int has_entries(struct flattener *flat, pickle_ref ref, bool dicts_count, int depth)
{
	const struct pickle *pickle = flat->pickle;
	enum pickle_type type = pickle_type(pickle, ref);
	struct pickle_items items =
		(type == PICKLE_DICT ? pickle_pairs : pickle_items)(pickle, ref);
	int found = 0;

	if (type != PICKLE_DICT && type != PICKLE_LIST && type != PICKLE_TUPLE)
		return 0;
	TRY(pickle_check_depth(depth, flat->err));
	TRY(allowance_spend(&flat->allowance, items.count, flat->err));
	if (type == PICKLE_DICT && dicts_count)
		return 1;
	for (size_t i = 0; i < items.count && !found; i++)
		found = torch_is_tensor(pickle, items.at[i]) ?
				1 :
				has_entries(flat, content_of(pickle, items.at[i]),
					    dicts_count && type == PICKLE_LIST, depth + 1);
	return found;
}

/* `key` is absent for the item of a list, which goes by its index. */
static int extend_name(struct flattener *flat, pickle_ref key, size_t index)
{
	const struct pickle *pickle = flat->pickle;

	if (!key)
		buf_printf(&flat->name, "%zu", index);
	else if (pickle_string(pickle, key))
		buf_add(&flat->name, pickle_string(pickle, key), pickle_count(pickle, key));
	else
		TRY(pickle_text(pickle, key, &flat->allowance, &flat->name, flat->err));
	TRY(buf_check(&flat->name, flat->err));
	return allowance_spend(&flat->allowance, ENTRY_COST + flat->name.len, flat->err);
}

static int flatten(struct flattener *flat, pickle_ref ref, int depth)
{
	const struct pickle *pickle = flat->pickle;
	pickle_ref content = content_of(pickle, ref);
	bool is_dict = pickle_type(pickle, content) == PICKLE_DICT;
	struct pickle_items items = (is_dict ? pickle_pairs : pickle_items)(pickle, content);
	size_t len = flat->name.len;
	int rc;

	if (torch_is_tensor(pickle, ref))
		return add_tensor(flat, ref);
	rc = has_entries(flat, content, true, depth);
	if (rc <= 0)
		return rc ? blame(flat, rc, "value") : add_value(flat, ref);
	for (size_t i = 0; i < items.count; i++) {
		pickle_ref key = is_dict ? items.at[i++] : 0;

		flat->name.len = len;
		buf_puts(&flat->name, depth ? "." : "");
		rc = extend_name(flat, key, i);
		TRY(blame(flat, rc, "value"));
		if (depth || shard_claim(flat->shard, flat->name.data, flat->name.len))
			TRY(flatten(flat, items.at[i], depth + 1));
	}
	return 0;
}

static int add_entries(struct catalog *catalog, const struct shard *shard, bool merge,
		       struct ckptfs_error *err)
{
	struct source source = source_of_file(&shard->file->file, shard->fd);
	CLEANUP(torch_file_free) struct torch_file file = { 0 };
	CLEANUP(flattener_free)
	struct flattener flat = { .catalog = catalog,
				  .shard = shard,
				  .file = &file,
				  .pickle = &file.pickle,
				  .where = source.name,
				  .merge = merge,
				  .err = err };

	TRY(torch_file_read(&file, &source, err));
	torch_file_prefetch(&file);
	flat.allowance = allowance_of(&file.pickle);
	buf_puts(&flat.name, "");
	TRY(buf_check(&flat.name, err));
	return flatten(&flat, file.pickle.root, 0);
}

int torch_add_entries(struct catalog *catalog, const struct shard *shard, struct ckptfs_error *err)
{
	return add_entries(catalog, shard, false, err);
}

int torch_merge_entries(struct catalog *catalog, const struct shard *shard,
			struct ckptfs_error *err)
{
	return add_entries(catalog, shard, true, err);
}
