#include "format/pack/entries.h"

#include "catalog/nesting.h"
#include "format/pack/packs.h"

#define TAG_SIZE 4
#define KEYS_TAG "KEYS"
#define CHANGED_TAG "DIFF"

struct parser {
	struct catalog *catalog;
	struct pack *pack;
	const struct store *store;
	const char *path;
	const char *at, *end;
	/* Those of this pack, with NULL for a value that an earlier part has supplied. */
	ARRAY(struct tensor *) tensors;
	ARRAY(struct value *) values;
	struct ckptfs_error *err;
};

static void parser_free(struct parser *parser)
{
	free(parser->tensors.items);
	free(parser->values.items);
}

struct string {
	const char *data;
	uint32_t len;
};

static int malformed(const struct parser *parser, const char *cause)
{
	return error_set(parser->err, EBADMSG, "%s: the index %s", parser->path, cause);
}

/* `to` may be NULL. */
static int take(struct parser *parser, void *to, size_t len)
{
	if (len > (size_t)(parser->end - parser->at))
		return malformed(parser, "ends in the middle of an entry");
	if (to)
		memcpy(to, parser->at, len);
	parser->at += len;
	return 0;
}

static int take_string(struct parser *parser, struct string *string)
{
	TRY(take(parser, &string->len, sizeof(string->len)));
	string->data = parser->at;
	return take(parser, NULL, string->len);
}

/* The same for a string that has no NUL in it and fits in `size` bytes with one after it. */
static int take_text(struct parser *parser, char *text, size_t size)
{
	struct string string = { 0 };

	TRY(take_string(parser, &string));
	if (string.len >= size || memchr(string.data, '\0', string.len))
		return malformed(parser, "has an impossible dtype or asset name");
	memcpy(text, string.data, string.len);
	text[string.len] = '\0';
	return 0;
}

static int take_list(struct parser *parser, int (*take_entry)(struct parser *))
{
	uint32_t count = 0;

	TRY(take(parser, &count, sizeof(count)));
	while (count--)
		TRY(take_entry(parser));
	return 0;
}

static int take_chunk(struct parser *parser, struct tensor *tensor)
{
	size_t terms = (size_t)tensor->ndim * sizeof(int64_t);
	struct item item = { .store = parser->store };
	struct chunk *chunk;
	struct box box;

	TRY(take(parser, box.start, terms));
	TRY(take(parser, box.size, terms));
	TRY(take(parser, &item.offset, sizeof(item.offset)));
	if (!box_fits(tensor->ndim, box.start, box.size, tensor->shape))
		return tensor_error(parser->err, EBADMSG, parser->path, tensor,
				    "a chunk lies outside its shape");
	item.length = dtype_bytes(tensor->stored, box_volume(tensor->ndim, box.size));
	TRY(catalog_add_chunk(parser->catalog, tensor, box.start, box.size, &item, &chunk,
			      parser->err));
	if (!chunk)
		return 0;
	TRY(extents_add(&parser->pack->extents, tensor, chunk, parser->err));
	return chunk_place(tensor, chunk, item.store, item.offset, item.length, NULL, 0,
			   parser->err);
}

int pack_declare_tensor(struct catalog *catalog, const char *where, const char *name, size_t len,
			enum ckptfs_dtype dtype, int ndim, const int64_t *shape,
			struct tensor **out, struct ckptfs_error *err)
{
	*out = catalog_tensor(catalog, name, len);
	if (!*out)
		return catalog_add_tensor(catalog, where, name, len, dtype, ndim, shape, out, err);
	if ((*out)->stored != dtype || (*out)->ndim != ndim ||
	    (ndim && memcmp((*out)->shape, shape, (size_t)ndim * sizeof(*shape)) != 0))
		return tensor_error(err, EBADMSG, where, *out,
				    "its chunks disagree about its dtype or shape");
	return 0;
}

static int take_tensor(struct parser *parser)
{
	int64_t shape[CKPTFS_MAX_DIMS];
	struct tensor *tensor;
	uint32_t ndim = 0, chunks = 0;
	struct string name = { 0 };
	char dtype[32];

	TRY(take_string(parser, &name));
	TRY(take_text(parser, dtype, sizeof(dtype)));
	TRY(take(parser, &ndim, sizeof(ndim)));
	if (ndim > CKPTFS_MAX_DIMS)
		return malformed(parser, "has a tensor with too many dimensions");
	TRY(take(parser, shape, ndim * sizeof(*shape)));
	TRY(pack_declare_tensor(parser->catalog, parser->path, name.data, name.len,
				ckptfs_dtype_parse(dtype), (int)ndim, shape, &tensor, parser->err));
	if (!ARRAY_PUSH(&parser->tensors))
		return error_no_memory(parser->err);
	parser->tensors.items[parser->tensors.count - 1] = tensor;
	TRY(take(parser, &chunks, sizeof(chunks)));
	while (chunks--)
		TRY(take_chunk(parser, tensor));
	return 0;
}

/* `bytes` is NULL for an entry that an earlier part has supplied. */
static int take_range(struct parser *parser, struct bytes *bytes)
{
	uint64_t range[2] = { 0 };

	TRY(take(parser, range, sizeof(range)));
	if (!bytes || range[0] == PACK_ABSENT)
		return 0;
	return catalog_store_bytes(parser->catalog, parser->store, range[0], range[1], bytes,
				   parser->err);
}

static int take_value(struct parser *parser)
{
	struct value *value = NULL;
	struct string name = { 0 };

	TRY(take_string(parser, &name));
	if (!catalog_value(parser->catalog, name.data, name.len))
		TRY(catalog_add_value(parser->catalog, parser->path, name.data, name.len, &value,
				      parser->err));
	if (!ARRAY_PUSH(&parser->values))
		return error_no_memory(parser->err);
	parser->values.items[parser->values.count - 1] = value;
	TRY(take_range(parser, value ? &value->text : NULL));
	TRY(take_range(parser, value ? &value->blob : NULL));
	if (value && !bytes_exist(&value->text) && !bytes_exist(&value->blob))
		return malformed(parser, "has a value without content");
	return 0;
}

static int take_asset(struct parser *parser)
{
	struct bytes bytes = { 0 };
	char name[MAX_ASSET_NAME + 1];

	TRY(take_text(parser, name, sizeof(name)));
	TRY(take_range(parser, &bytes));
	if (!bytes_exist(&bytes))
		return malformed(parser, "has an asset without content");
	return catalog_add_asset(parser->catalog, name, &bytes, parser->err);
}

static int take_keys(struct parser *parser, const struct string *keys)
{
	const struct entry_order order = { parser->tensors.items, parser->values.items,
					   parser->tensors.count, parser->values.count };

	TRY(nestings_take(parser->catalog, parser->path, keys->data, keys->len, &order,
			  parser->err));
	for (size_t i = 0; i < order.value_count; i++) {
		struct value *value = order.values[i];

		/* Anyone may have written this blob, whatever the index says of it. */
		if (value && value->kind == VALUE_PLAIN)
			value->kind = VALUE_PICKLED;
	}
	return 0;
}

static void take_changed(struct packs *packs, const struct string *content)
{
	uint64_t counts[2] = { 0 };

	memcpy(counts, content->data, MIN(content->len, sizeof(counts)));
	packs->changed += MIN(counts[0], counts[1]);
	packs->tensor_bytes += counts[1];
}

/* A reader may ignore whatever follows the assets, so it stops at what is no addition. */
static int take_additions(struct parser *parser)
{
	struct string content = { 0 };

	while ((size_t)(parser->end - parser->at) >= TAG_SIZE + sizeof(content.len)) {
		const char *tag = parser->at;

		memcpy(&content.len, tag + TAG_SIZE, sizeof(content.len));
		content.data = tag + TAG_SIZE + sizeof(content.len);
		if (content.len > (size_t)(parser->end - content.data))
			break;
		parser->at = content.data + content.len;
		if (!memcmp(tag, KEYS_TAG, TAG_SIZE))
			TRY(take_keys(parser, &content));
		else if (!memcmp(tag, CHANGED_TAG, TAG_SIZE))
			take_changed(parser->pack->packs, &content);
	}
	return 0;
}

int pack_add_entries(struct catalog *catalog, struct pack *pack, struct ckptfs_error *err)
{
	const char *index = pack->index;
	CLEANUP(parser_free)
	struct parser parser = { .catalog = catalog,
				 .pack = pack,
				 .store = &pack->store,
				 .path = pack->store.file->path,
				 .at = index,
				 .end = index + pack->header.index_size,
				 .err = err };

	TRY(take(&parser, NULL, pack_frame_count(&pack->header) * sizeof(struct pack_frame)));
	TRY(take_list(&parser, take_tensor));
	extents_sort(&pack->extents);
	TRY(take_list(&parser, take_value));
	TRY(take_list(&parser, take_asset));
	return take_additions(&parser);
}

static void put_count(struct buf *out, size_t count)
{
	buf_add(out, &(uint32_t){ count }, sizeof(uint32_t));
}

void pack_put_string(struct buf *out, const char *text, size_t len)
{
	put_count(out, len);
	buf_add(out, text, len);
}

static void put_tensor(struct buf *out, const struct tensor *tensor)
{
	const char *dtype = dtypes[tensor->dtype].name;
	size_t terms = (size_t)tensor->ndim * sizeof(int64_t);

	pack_put_string(out, tensor->name, tensor->name_len);
	pack_put_string(out, dtype, strlen(dtype));
	put_count(out, tensor->ndim);
	buf_add(out, tensor->shape, terms);
	put_count(out, tensor->chunks.count);
	for (size_t i = 0; i < tensor->chunks.count; i++) {
		const struct chunk *chunk = &tensor->chunks.items[i];

		buf_add(out, chunk->start, terms);
		buf_add(out, chunk->size, terms);
		buf_add(out, &chunk->item.offset, sizeof(chunk->item.offset));
	}
}

void pack_put_tensors(struct buf *out, const struct catalog *catalog)
{
	put_count(out, catalog->tensors.count);
	for (size_t i = 0; i < catalog->tensors.count; i++)
		put_tensor(out, catalog->tensors.items[i]);
}

void pack_put_additions(struct buf *out, const struct catalog *catalog)
{
	CLEANUP(buf_free) struct buf keys = { 0 };

	nestings_put(&keys, catalog);
	out->failed |= keys.failed;
	if (!keys.len)
		return;
	buf_puts(out, KEYS_TAG);
	pack_put_string(out, keys.data, keys.len);
}

void pack_put_changed(char out[PACK_CHANGED_SIZE], uint64_t changed, uint64_t bytes)
{
	const uint64_t counts[] = { changed, bytes };

	out = mempcpy(out, CHANGED_TAG, TAG_SIZE);
	out = mempcpy(out, &(uint32_t){ sizeof(counts) }, sizeof(uint32_t));
	memcpy(out, counts, sizeof(counts));
}
