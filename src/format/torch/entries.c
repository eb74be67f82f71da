#include "format/torch/entries.h"

#include "catalog/nesting.h"
#include "format/faults.h"
#include "format/ranks.h"
#include "format/torch/array.h"
#include "format/torch/blob.h"
#include "format/torch/dtensor.h"
#include "format/torch/file.h"
#include "format/torch/text.h"
#include "parse/pickle_opcodes.h"

/* An entry's place in the catalog is charged to the allowance as this many more bytes of name. */
#define ENTRY_COST 64

struct flattener {
	struct catalog *catalog;
	const struct shard *shard;
	const struct torch_part *part;
	const struct torch_file *file;
	const struct pickle *pickle;
	const char *where;
	struct ranks *ranks; /* NULL unless the file is one rank's */
	struct allowance allowance;
	struct buf name, nesting, text;
	struct blob_writer blobs;
	struct ckptfs_error *err;
};

static void flattener_free(struct flattener *flat)
{
	buf_free(&flat->name);
	buf_free(&flat->nesting);
	buf_free(&flat->text);
	blob_writer_free(&flat->blobs);
}

static int blame(const struct flattener *flat, int rc, const char *kind)
{
	return blame_entry(flat->err, rc, flat->where, kind, flat->name.data);
}

static int keep_nesting(const struct flattener *flat, const char **out)
{
	return catalog_keep_nesting(flat->catalog, flat->nesting.data, flat->nesting.len, out,
				    flat->err);
}

/* An item's `kind` is the CRC of its storage. `part` is NULL for a plain tensor. */
static int add_chunk(const struct flattener *flat, const struct torch_tensor *stored,
		     const struct dtensor *part)
{
	const struct store *store = &flat->part->entry->store;
	const int64_t *shape = part ? part->shape : stored->shape;
	struct tensor *tensor;
	struct torch_extent extent;
	struct chunk *chunk;
	struct item item;

	TRY(ranks_add_tensor(flat->ranks, flat->catalog, flat->where, flat->name.data,
			     flat->name.len, stored->dtype, stored->ndim, shape, &tensor,
			     flat->err));
	TRY(keep_nesting(flat, &tensor->nesting));
	TRY(blame(flat, torch_file_locate(flat->file, stored, &extent, flat->err), "tensor"));
	item = (struct item){ store, extent.offset, extent.room, extent.crc };
	TRY(catalog_add_chunk(flat->catalog, tensor, part ? part->start : NULL,
			      part ? part->size : NULL, &item, &chunk, flat->err));
	if (!chunk)
		return 0;
	return chunk_place(tensor, chunk, store, extent.offset, extent.room, stored->strides,
			   extent.fixups, flat->err);
}

static int add_array(struct flattener *flat, const struct torch_array *array)
{
	struct tensor *tensor;

	TRY(blame(flat, allowance_spend(&flat->allowance, array->size, flat->err), "tensor"));
	TRY(catalog_add_tensor(flat->catalog, flat->where, flat->name.data, flat->name.len,
			       array->dtype, array->ndim, array->shape, &tensor, flat->err));
	TRY(keep_nesting(flat, &tensor->nesting));
	return torch_array_place(flat->catalog, &flat->part->entry->file, array, tensor, flat->err);
}

static int add_tensor(struct flattener *flat, pickle_ref ref)
{
	bool is_part = torch_is_dtensor(flat->pickle, ref);
	struct torch_tensor stored;
	struct ckptfs_error fault;
	struct torch_array array;
	struct dtensor part;
	int is_array = torch_array_decode(flat->pickle, ref, &array, &fault);

	if (is_array > 0)
		return add_array(flat, &array);
	if (is_array < 0 || (is_part ? dtensor_decode(flat->pickle, ref, &part, &stored, &fault) :
				       torch_tensor_decode(flat->pickle, ref, &stored, &fault)) < 0)
		return unsupported_add(flat->catalog, flat->where, flat->name.data, flat->name.len,
				       &fault, flat->err);
	return add_chunk(flat, &stored, is_part ? &part : NULL);
}

static int keep(const struct flattener *flat, const struct buf *from, struct bytes *to)
{
	to->literal = arena_copy(&flat->catalog->arena, from->data, from->len);
	to->size = from->len;
	return to->literal ? 0 : error_no_memory(flat->err);
}

/* Writes a value's text and, if it needs and can have one, its blob. Returns its kind. */
static int write_forms(struct flattener *flat, pickle_ref ref, struct buf *blob)
{
	int kind, rc;

	flat->text.len = 0;
	kind = pickle_describe(flat->pickle, ref, &flat->allowance, &flat->text, flat->err);
	if (kind < 0 || kind == VALUE_JSON ||
	    (kind == VALUE_DESCRIBED && flat->pickle->drops_calls))
		return kind;
	rc = blob_write(&flat->blobs, ref, blob);
	if (kind != VALUE_DESCRIBED)
		return rc ?: kind;
	if (!is_bad_content(rc))
		return rc ?: VALUE_PICKLED;
	blob->len = 0;
	return kind;
}

static bool holds(const struct bytes *kept, const struct buf *bytes)
{
	return kept->size == bytes->len &&
	       (!bytes->len || !memcmp(kept->literal, bytes->data, bytes->len));
}

static int add_value(struct flattener *flat, pickle_ref ref)
{
	struct value *value =
		flat->ranks ? catalog_value(flat->catalog, flat->name.data, flat->name.len) : NULL;
	CLEANUP(buf_free) struct buf blob = { 0 };
	int kind = write_forms(flat, ref, &blob);

	TRY(blame(flat, kind, "value"));
	if (value && holds(&value->text, &flat->text) && holds(&value->blob, &blob))
		return ranks_repeat_value(flat->ranks, value, NULL, flat->err);
	TRY(ranks_add_value(flat->ranks, flat->catalog, flat->where, flat->name.data,
			    flat->name.len, &value, flat->err));
	value->kind = kind;
	TRY(keep_nesting(flat, &value->nesting));
	TRY(keep(flat, &flat->text, &value->text));
	return blob.len ? keep(flat, &blob, &value->blob) : 0;
}

static bool is_module(const struct pickle *pickle, pickle_ref ref)
{
	return pickle_type(pickle, ref) == PICKLE_OBJECT &&
	       pickle_type(pickle, pickle_field(pickle, ref, "_parameters")) == PICKLE_DICT &&
	       pickle_type(pickle, pickle_field(pickle, ref, "_modules")) == PICKLE_DICT;
}

/*
 * A subclass of dict or list keeps its items apart from its attributes. A named tuple is nothing
 * but the arguments of its __new__().
 */
static pickle_ref content_of(const struct pickle *pickle, pickle_ref ref)
{
	if (pickle_type(pickle, ref) != PICKLE_OBJECT)
		return ref;
	if (pickle_part(pickle, ref, PICKLE_CONTENT))
		return pickle_part(pickle, ref, PICKLE_CONTENT);
	return pickle_count(pickle, ref) == OP_NEWOBJ && !pickle_part(pickle, ref, PICKLE_STATE) ?
		       pickle_part(pickle, ref, PICKLE_ARGS) :
		       ref;
}

static int is_or_has_entries(struct flattener *flat, pickle_ref ref, bool dicts_count, int depth);

/*
 * 1 if a container has a tensor or module inside, or if `dicts_count` and it is a dict or reaches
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
		found = is_or_has_entries(flat, items.at[i], dicts_count && type == PICKLE_LIST,
					  depth + 1);
	return found;
}

static int is_or_has_entries(struct flattener *flat, pickle_ref ref, bool dicts_count, int depth)
{
	if (torch_is_tensor(flat->pickle, ref) || is_module(flat->pickle, ref))
		return 1;
	return has_entries(flat, content_of(flat->pickle, ref), dicts_count, depth);
}

/* An item goes by its index in a list, and under a tensor for a key, as in optimizer.state. */
static int extend_name(struct flattener *flat, pickle_ref key, size_t index)
{
	if (!key || torch_is_tensor(flat->pickle, key))
		buf_printf(&flat->name, "%zu", index);
	else
		TRY(pickle_key_text(flat->pickle, key, &flat->allowance, &flat->name, flat->err));
	TRY(buf_check(&flat->name, flat->err));
	return allowance_spend(&flat->allowance, ENTRY_COST + flat->name.len, flat->err);
}

static enum step step_of(const struct pickle *pickle, pickle_ref container, pickle_ref key)
{
	if (!key)
		return pickle_type(pickle, container) == PICKLE_TUPLE ? STEP_TUPLE : STEP_LIST;
	if (pickle_type(pickle, key) == PICKLE_STRING)
		return STEP_STRING;
	if (pickle_type(pickle, key) == PICKLE_INT)
		return STEP_INTEGER;
	return torch_is_tensor(pickle, key) ? STEP_UNTYPED : STEP_PICKLED;
}

/* Adds the step for the name's end, from `start`. */
static int extend_nesting(struct flattener *flat, enum step step, pickle_ref key, size_t start)
{
	int rc = step == STEP_PICKLED ? blob_pickle(&flat->blobs, key) : 0;

	if (rc == -ENOTSUP)
		step = STEP_UNTYPED;
	else
		TRY(rc);
	nesting_add_step(&flat->nesting, step, &flat->blobs.out, flat->name.data + start,
			 flat->name.len - start);
	TRY(buf_check(&flat->nesting, flat->err));
	return allowance_spend(&flat->allowance, flat->nesting.len / 4, flat->err);
}

/* For a container that is no plain dict, list or tuple. */
static int note_class(struct flattener *flat, pickle_ref ref)
{
	const struct pickle *pickle = flat->pickle;
	int rc;

	if (pickle_origin(pickle, ref) || !strcmp(pickle_class(pickle, ref), "collections.deque"))
		rc = blob_pickle_empty(&flat->blobs, ref);
	else if (pickle_type(pickle, ref) == PICKLE_OBJECT)
		rc = blob_pickle(&flat->blobs, pickle_part(pickle, ref, PICKLE_CLASS));
	else
		return 0;
	if (rc == 0)
		nesting_add_class(&flat->nesting, &flat->blobs.out);
	return rc == -ENOTSUP ? 0 : rc;
}

/* Tensors and values are listed apart, so this tells how a dict's items lay among one another. */
static int note_place(struct flattener *flat, pickle_ref item, size_t *passed, int depth)
{
	int has_tensors = is_or_has_entries(flat, item, false, depth);

	TRY(has_tensors);
	if (has_tensors)
		nesting_add_passed(&flat->nesting, *passed);
	*passed = has_tensors ? 0 : *passed + 1;
	return buf_check(&flat->nesting, flat->err);
}

static int note_guise(struct flattener *flat, pickle_ref tensor)
{
	const struct pickle *pickle = flat->pickle;
	const char *maker = pickle_short_class(pickle, tensor);
	pickle_ref args = pickle_part(pickle, tensor, PICKLE_ARGS);
	enum guise guise = GUISE_NONE;

	if (!strncmp(maker, "_rebuild_parameter", strlen("_rebuild_parameter")))
		guise = pickle_is_true(pickle, pickle_item(pickle, args, 1)) ?
				GUISE_PARAMETER :
				GUISE_FROZEN_PARAMETER;
	else if (!strncmp(maker, "_rebuild_tensor_v", strlen("_rebuild_tensor_v")) &&
		 pickle_is_true(pickle, pickle_item(pickle, args, 4)))
		guise = GUISE_WITH_GRAD;
	if (flat->nesting.len)
		nesting_add_guise(&flat->nesting, guise);
	return buf_check(&flat->nesting, flat->err);
}

/* Keeps the `_metadata` attribute of a state dict, which maps each module's name to a dict. */
static int note_versions(struct flattener *flat, pickle_ref dict, int depth)
{
	const struct pickle *pickle = flat->pickle;
	pickle_ref metadata = pickle_field(pickle, pickle_origin(pickle, dict), "_metadata");
	struct pickle_items pairs = pickle_pairs(pickle, metadata);
	struct buf *out = &flat->catalog->versions;

	for (size_t i = 0; i < pairs.count; i += 2) {
		const char *module = pickle_string(pickle, pairs.at[i]);
		size_t before = out->len;

		buf_puts(out, flat->name.data);
		buf_puts(out, depth ? "." : "");
		buf_puts(out, module ?: "");
		buf_puts(out, module && *module ? "." : "");
		buf_add(out, "", 1);
		TRY(allowance_spend(&flat->allowance, out->len - before, flat->err));
		TRY(pickle_text(pickle, pairs.at[i + 1], &flat->allowance, out, flat->err));
		buf_add(out, "", 1);
	}
	return buf_check(out, flat->err);
}

/* 1 unless the module keeps that name out of its state dict. */
static int is_persistent(struct flattener *flat, pickle_ref module, pickle_ref key)
{
	const struct pickle *pickle = flat->pickle;
	struct pickle_items names =
		pickle_items(pickle, pickle_field(pickle, module, "_non_persistent_buffers_set"));
	const char *name = pickle_string(pickle, key) ?: "";

	TRY(allowance_spend(&flat->allowance, names.count * (1 + strlen(name) / 64), flat->err));
	for (size_t i = 0; i < names.count; i++)
		if (pickle_string_is(pickle, names.at[i], name))
			return 0;
	return 1;
}

/* Lists the parameters and buffers of a pickled nn.Module as its state dict, whose keys begin at
 * `start` in the name. */
static int add_module(struct flattener *flat, pickle_ref ref, size_t start, int depth)
{
	static const char *const fields[] = { "_parameters", "_buffers", "_modules" };
	const struct pickle *pickle = flat->pickle;
	size_t len = flat->name.len, steps = flat->nesting.len;

	TRY(blame(flat, pickle_check_depth(depth, flat->err), "value"));
	for (size_t f = 0; f < COUNT_OF(fields); f++) {
		struct pickle_items pairs =
			pickle_pairs(pickle, pickle_field(pickle, ref, fields[f]));

		for (size_t i = 0; i < pairs.count; i += 2) {
			int listed = f == 1 ? is_persistent(flat, ref, pairs.at[i]) : 1;

			TRY(blame(flat, listed, "value"));
			if (!listed)
				continue;
			flat->name.len = len;
			buf_puts(&flat->name, depth ? "." : "");
			TRY(blame(flat, extend_name(flat, pairs.at[i], 0), "value"));
			flat->nesting.len = steps;
			if (is_module(pickle, pairs.at[i + 1]))
				TRY(add_module(flat, pairs.at[i + 1], start, depth + 1));
			if (!torch_is_tensor(pickle, pairs.at[i + 1]))
				continue;
			TRY(blame(flat, extend_nesting(flat, STEP_STRING, 0, start), "tensor"));
			TRY(add_tensor(flat, pairs.at[i + 1]));
		}
	}
	return 0;
}

static int flatten(struct flattener *flat, pickle_ref ref, int depth)
{
	const struct pickle *pickle = flat->pickle;
	pickle_ref content = content_of(pickle, ref);
	bool is_dict = pickle_type(pickle, content) == PICKLE_DICT;
	struct pickle_items items = (is_dict ? pickle_pairs : pickle_items)(pickle, content);
	size_t len = flat->name.len, start = len + (depth > 0), passed = 0, steps;
	int rc;

	if (torch_is_tensor(pickle, ref))
		return note_guise(flat, ref) ?: add_tensor(flat, ref);
	if (is_module(pickle, ref))
		return add_value(flat, ref) ?: add_module(flat, ref, start, depth);
	/* DCP drops an empty dict, but an optimizer, for one, cannot be restored without it. */
	rc = depth && !items.count ? 0 : has_entries(flat, content, true, depth);
	if (rc <= 0)
		return rc ? blame(flat, rc, "value") : add_value(flat, ref);
	if (depth)
		TRY(blame(flat, note_class(flat, ref), "value"));
	TRY(blame(flat, note_versions(flat, ref, depth), "value"));
	steps = flat->nesting.len;
	for (size_t i = 0; i < items.count; i++) {
		pickle_ref key = is_dict ? items.at[i++] : 0;

		flat->name.len = len;
		buf_puts(&flat->name, depth ? "." : "");
		flat->nesting.len = steps;
		rc = extend_name(flat, key, is_dict ? i / 2 : i) ?:
			     extend_nesting(flat, step_of(pickle, content, key), key, start);
		if (!rc && flat->part->is_wanted &&
		    !flat->part->is_wanted(flat->part->arg, flat->name.data, flat->name.len))
			continue;
		if (!rc && is_dict)
			rc = note_place(flat, items.at[i], &passed, depth + 1);
		TRY(blame(flat, rc, "value"));
		if (depth || shard_claim(flat->shard, flat->name.data, flat->name.len))
			TRY(flatten(flat, items.at[i], depth + 1));
	}
	return 0;
}

static int add_part(struct catalog *catalog, const struct torch_part *part,
		    const struct shard *shard, struct ranks *ranks, struct ckptfs_error *err)
{
	const struct pickle *pickle = &part->file->pickle;
	CLEANUP(flattener_free)
	struct flattener flat = { .catalog = catalog,
				  .shard = shard,
				  .part = part,
				  .file = part->file,
				  .pickle = pickle,
				  .where = part->file->source->name,
				  .ranks = ranks,
				  .allowance = allowance_of(pickle),
				  .err = err };

	torch_file_prefetch(part->file);
	flat.blobs =
		(struct blob_writer){ .pickle = pickle, .allowance = flat.allowance, .err = err };
	buf_puts(&flat.name, part->name ?: "");
	buf_puts(&flat.nesting, part->nesting ?: "");
	TRY(buf_check(&flat.name, err));
	return flatten(&flat, part->ref, part->name != NULL);
}

int torch_add_part(struct catalog *catalog, const struct torch_part *part, struct ckptfs_error *err)
{
	return add_part(catalog, part, &(struct shard){ 0 }, NULL, err);
}

static int add_entries(struct catalog *catalog, const struct shard *shard, struct ranks *ranks,
		       struct ckptfs_error *err)
{
	struct source source = source_of_file(&shard->file->file, shard->io);
	CLEANUP(torch_file_free) struct torch_file file = { 0 };

	TRY(torch_file_read(&file, &source, err));
	return add_part(catalog,
			&(struct torch_part){ shard->file, &file, .ref = file.pickle.root }, shard,
			ranks, err);
}

int torch_add_entries(struct catalog *catalog, const struct shard *shard, struct ckptfs_error *err)
{
	return add_entries(catalog, shard, NULL, err);
}

int torch_merge_entries(struct catalog *catalog, const struct shard *shard,
			struct ckptfs_error *err)
{
	/* The name is model_world_size_W_rank_R.pt. */
	const char *rank = strrchr(file_name(&shard->file->file), '_') + 1;

	TRY(ranks_begin(catalog->state, strtoul(rank, NULL, 10), err));
	return add_entries(catalog, shard, catalog->state, err);
}
