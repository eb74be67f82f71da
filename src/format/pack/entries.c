#include "format/pack/entries.h"

#include "format/pack/delta.h"

#define TAG_SIZE 4
#define KEYS_TAG "KEYS"
#define FURTHER_TAG "BASE"
#define CHANGED_TAG "DIFF"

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

static int note_extent(struct entry_reader *reader, const struct tensor *tensor,
		       struct chunk *chunk)
{
	struct pack *pack = reader->arg;

	return chunk ? extents_add(&pack->extents, tensor, chunk, reader->err) : 0;
}

static int take_keys(const struct entry_reader *reader, const char *keys, size_t len)
{
	const struct entry_order order = entries_order(reader);

	TRY(nestings_take(reader->catalog, reader->store->file->path, keys, len, &order,
			  reader->err));
	for (size_t i = 0; i < order.value_count; i++) {
		struct value *value = order.values[i];

		/* Anyone may have written this blob, whatever the index says of it. */
		if (value && value->kind == VALUE_PLAIN)
			value->kind = VALUE_PICKLED;
	}
	return 0;
}

static void take_changed(struct packs *packs, const char *content, size_t len)
{
	uint64_t counts[2] = { 0 };

	memcpy(counts, content, MIN(len, sizeof(counts)));
	packs->changed += MIN(counts[0], counts[1]);
	packs->tensor_bytes += counts[1];
}

/* It is only a hint, so it ends where it says more than a chain's own references could. */
static int take_further(struct packs *packs, const char *content, size_t len,
			struct ckptfs_error *err)
{
	string_list_free(&packs->further);
	for (size_t at = 0; packs->further.count < MAX_DELTAS - 1; at += strlen(content + at) + 1) {
		if (!memchr(content + at, '\0', MIN(len - at, PACK_MAX_REFERENCE + 1)))
			break;
		if (string_list_add(&packs->further, content + at))
			return error_no_memory(err);
	}
	return 0;
}

/* A reader may ignore whatever follows the assets, so it stops at what is no addition. */
static int take_additions(const struct entry_reader *reader, struct packs *packs)
{
	uint32_t len;

	for (const char *tag = reader->at; (size_t)(reader->end - tag) >= TAG_SIZE + sizeof(len);) {
		const char *content = tag + TAG_SIZE + sizeof(len);

		memcpy(&len, tag + TAG_SIZE, sizeof(len));
		if (len > (size_t)(reader->end - content))
			break;
		if (!memcmp(tag, KEYS_TAG, TAG_SIZE))
			TRY(take_keys(reader, content, len));
		else if (!memcmp(tag, FURTHER_TAG, TAG_SIZE))
			TRY(take_further(packs, content, len, reader->err));
		else if (!memcmp(tag, CHANGED_TAG, TAG_SIZE))
			take_changed(packs, content, len);
		tag = content + len;
	}
	return 0;
}

int pack_add_entries(struct catalog *catalog, struct pack *pack, struct ckptfs_error *err)
{
	uint64_t table_size = pack_frame_count(&pack->header) * sizeof(struct pack_frame);
	CLEANUP(entry_reader_free)
	struct entry_reader reader = { .catalog = catalog,
				       .store = &pack->store,
				       .at = pack->index,
				       .end = (char *)pack->index + pack->header.index_size,
				       .add_tensor = pack_declare_tensor,
				       .after_chunk = note_extent,
				       .arg = pack,
				       .err = err };

	if (table_size > pack->header.index_size)
		return entries_malformed(&reader, "ends in the middle of an entry");
	reader.at += table_size;
	TRY(entries_take(&reader));
	extents_sort(&pack->extents);
	return take_additions(&reader, pack->packs);
}

void pack_put_string(struct buf *out, const char *text, size_t len)
{
	entries_put_string((struct entry_writer){ .out = out }, text, len);
}

void pack_put_tensors(struct buf *out, const struct catalog *catalog)
{
	const struct entry_writer writer = { .out = out };

	entries_put_count(writer, catalog->tensors.count);
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];
		const struct chunk *chunks = tensor->chunks.items;

		entries_put_tensor(writer, tensor);
		for (size_t c = 0; c < tensor->chunks.count; c++)
			entries_put_chunk(writer, tensor, &chunks[c], chunks[c].item.offset);
	}
}

static void put_addition(struct buf *out, const char *tag, const struct buf *content)
{
	out->failed |= content->failed;
	if (!content->len)
		return;
	buf_puts(out, tag);
	pack_put_string(out, content->data, content->len);
}

void pack_put_additions(struct buf *out, const struct catalog *catalog)
{
	CLEANUP(buf_free) struct buf keys = { 0 };

	nestings_put(&keys, catalog);
	put_addition(out, KEYS_TAG, &keys);
}

void pack_put_further(struct buf *out, const struct catalog *base)
{
	CLEANUP(buf_free) struct buf references = { 0 };

	for (; delta_base(base); base = delta_base(base))
		buf_add(&references, packs_of(base)->reference,
			strlen(packs_of(base)->reference) + 1);
	put_addition(out, FURTHER_TAG, &references);
}

void pack_put_changed(char out[PACK_CHANGED_SIZE], uint64_t changed, uint64_t bytes)
{
	const uint64_t counts[] = { changed, bytes };

	out = mempcpy(out, CHANGED_TAG, TAG_SIZE);
	out = mempcpy(out, &(uint32_t){ sizeof(counts) }, sizeof(uint32_t));
	memcpy(out, counts, sizeof(counts));
}
