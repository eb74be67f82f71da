#include "format/entries.h"

/* The widths of numbers, unless they are compact. */
#define COUNT sizeof(uint32_t)
#define TERM sizeof(uint64_t)
#define MAX_SPELLING 10 /* of 64 bits, at seven to a byte */

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are copied as they lie");

/* ---- Writing ---- */

/* Returns where it ends. */
static uint8_t *spell(struct entry_writer writer, uint8_t *to, uint64_t number, size_t width)
{
	if (!writer.is_compact)
		return mempcpy(to, &number, width);
	for (; number >= 0x80; number >>= 7)
		*to++ = (uint8_t)(number | 0x80);
	*to = (uint8_t)number;
	return to + 1;
}

static void put_number(struct entry_writer writer, uint64_t number, size_t width)
{
	uint8_t bytes[MAX_SPELLING];

	buf_add(writer.out, bytes, (size_t)(spell(writer, bytes, number, width) - bytes));
}

void entries_put_count(struct entry_writer writer, size_t count)
{
	put_number(writer, count, COUNT);
}

void entries_put_string(struct entry_writer writer, const char *text, size_t len)
{
	entries_put_count(writer, len);
	buf_add(writer.out, text, len);
}

void entries_put_tensor(struct entry_writer writer, const struct tensor *tensor)
{
	const char *dtype = dtypes[tensor->dtype].name;

	entries_put_string(writer, tensor->name, tensor->name_len);
	entries_put_string(writer, dtype, strlen(dtype));
	entries_put_count(writer, (size_t)tensor->ndim);
	for (int d = 0; d < tensor->ndim; d++)
		put_number(writer, (uint64_t)tensor->shape[d], TERM);
	entries_put_count(writer, tensor->chunks.count);
}

void entries_put_chunk(struct entry_writer writer, const struct tensor *tensor,
		       const struct chunk *chunk, uint64_t offset)
{
	uint8_t bytes[(2 * CKPTFS_MAX_DIMS + 1) * MAX_SPELLING], *end = bytes;

	for (int d = 0; d < tensor->ndim; d++)
		end = spell(writer, end, (uint64_t)chunk->start[d], TERM);
	for (int d = 0; d < tensor->ndim; d++)
		end = spell(writer, end, (uint64_t)chunk->size[d], TERM);
	end = spell(writer, end, offset, TERM);
	buf_add(writer.out, bytes, (size_t)(end - bytes));
}

void entries_put_range(struct entry_writer writer, uint64_t offset, uint64_t size)
{
	put_number(writer, offset, TERM);
	put_number(writer, size, TERM);
}

/* ---- Reading ---- */

void entry_reader_free(struct entry_reader *reader)
{
	tensor_list_free(&reader->tensors);
	free(reader->values.items);
}

int entries_malformed(const struct entry_reader *reader, const char *cause)
{
	return error_set(reader->err, EBADMSG, "%s: the index %s", reader->store->file->path,
			 cause);
}

static int cut_short(const struct entry_reader *reader)
{
	return entries_malformed(reader, "ends in the middle of an entry");
}

static inline int take_number(struct entry_reader *reader, uint64_t *number, size_t width)
{
	const char *at = reader->at;
	uint64_t sum = 0;

	*number = 0;
	if (!reader->is_compact) {
		if (width > (size_t)(reader->end - at))
			return cut_short(reader);
		memcpy(number, at, width);
		reader->at += width;
		return 0;
	}
	for (unsigned shift = 0; shift < 64 && at < reader->end; shift += 7) {
		sum |= (uint64_t)(*at & 0x7f) << shift;
		if (!(*at++ & 0x80)) {
			reader->at = at;
			*number = sum;
			return 0;
		}
	}
	return cut_short(reader);
}

static int take_terms(struct entry_reader *reader, int64_t *terms, int count)
{
	for (int d = 0; d < count; d++)
		TRY(take_number(reader, (uint64_t *)&terms[d], TERM));
	return 0;
}

int entries_take_count(struct entry_reader *reader, size_t *count)
{
	uint64_t number;
	int rc = take_number(reader, &number, COUNT);

	*count = number;
	return rc;
}

int entries_take_string(struct entry_reader *reader, const char **text, size_t *len)
{
	*text = "";
	TRY(entries_take_count(reader, len));
	if (*len > (size_t)(reader->end - reader->at))
		return cut_short(reader);
	*text = reader->at;
	reader->at += *len;
	return 0;
}

/* The same for a string that has no NUL in it and fits in `size` bytes with one after it. */
static int take_text(struct entry_reader *reader, char *out, size_t size)
{
	const char *text;
	size_t len;

	TRY(entries_take_string(reader, &text, &len));
	if (len >= size || memchr(text, '\0', len))
		return entries_malformed(reader, "has an impossible dtype or asset name");
	*(char *)mempcpy(out, text, len) = '\0';
	return 0;
}

static int take_chunk(struct entry_reader *reader, struct tensor *tensor)
{
	struct item item = { .store = reader->store };
	struct chunk *chunk;
	struct box box;

	TRY(take_terms(reader, box.start, tensor->ndim));
	TRY(take_terms(reader, box.size, tensor->ndim));
	TRY(take_number(reader, &item.offset, TERM));
	if (!box_fits(tensor->ndim, box.start, box.size, tensor->shape))
		return tensor_error(reader->err, EBADMSG, item.store->file->path, tensor,
				    "a chunk lies outside its shape");
	item.offset += reader->base;
	item.length = dtype_bytes(tensor->stored, box_volume(tensor->ndim, box.size));
	TRY(catalog_add_chunk(reader->catalog, tensor, box.start, box.size, &item, &chunk,
			      reader->err));
	TRY(reader->after_chunk(reader, tensor, chunk));
	return chunk ? chunk_place(tensor, chunk, item.store, item.offset, item.length, NULL, 0,
				   reader->err) :
		       0;
}

/* Most tensors have the dtype of the one before, which saves looking it up. */
static int take_dtype(struct entry_reader *reader, enum ckptfs_dtype *dtype)
{
	size_t count = reader->tensors.count;
	char name[32];

	TRY(take_text(reader, name, sizeof(name)));
	*dtype = count ? reader->tensors.items[count - 1]->stored : CKPTFS_U8;
	if (strcmp(name, dtypes[*dtype].name) != 0)
		*dtype = ckptfs_dtype_parse(name);
	return 0;
}

/* Saves growing the array. Each chunk takes at least a byte of the index. */
static void reserve_chunks(const struct entry_reader *reader, struct tensor *tensor, size_t count)
{
	if (tensor->chunks.items || !count || count > (size_t)(reader->end - reader->at))
		return;
	tensor->chunks.items = malloc(count * sizeof(struct chunk));
	tensor->chunks.capacity = tensor->chunks.items ? count : 0;
}

static int take_tensor(struct entry_reader *reader)
{
	int64_t shape[CKPTFS_MAX_DIMS];
	enum ckptfs_dtype dtype;
	struct tensor **tensor;
	size_t len, ndim, chunks;
	const char *name;

	TRY(entries_take_string(reader, &name, &len));
	TRY(take_dtype(reader, &dtype));
	TRY(entries_take_count(reader, &ndim));
	if (ndim > CKPTFS_MAX_DIMS)
		return entries_malformed(reader, "has a tensor with too many dimensions");
	TRY(take_terms(reader, shape, (int)ndim));
	tensor = ARRAY_PUSH(&reader->tensors);
	if (!tensor)
		return error_no_memory(reader->err);
	TRY(reader->add_tensor(reader->catalog, reader->store->file->path, name, len, dtype,
			       (int)ndim, shape, tensor, reader->err));
	TRY(entries_take_count(reader, &chunks));
	reserve_chunks(reader, *tensor, chunks);
	while (chunks--)
		TRY(take_chunk(reader, *tensor));
	return 0;
}

/* `bytes` is NULL for an entry that the catalog had already. */
static int take_range(struct entry_reader *reader, struct bytes *bytes)
{
	uint64_t offset, size;

	TRY(take_number(reader, &offset, TERM));
	TRY(take_number(reader, &size, TERM));
	if (!bytes || offset == RANGE_ABSENT)
		return 0;
	return catalog_store_bytes(reader->catalog, reader->store, reader->base + offset, size,
				   bytes, reader->err);
}

static int take_value(struct entry_reader *reader)
{
	struct value *value = NULL;
	const char *name;
	size_t len;

	TRY(entries_take_string(reader, &name, &len));
	if (!catalog_value(reader->catalog, name, len))
		TRY(catalog_add_value(reader->catalog, reader->store->file->path, name, len, &value,
				      reader->err));
	if (!ARRAY_PUSH(&reader->values))
		return error_no_memory(reader->err);
	reader->values.items[reader->values.count - 1] = value;
	TRY(take_range(reader, value ? &value->text : NULL));
	TRY(take_range(reader, value ? &value->blob : NULL));
	if (value && !bytes_exist(&value->text) && !bytes_exist(&value->blob))
		return entries_malformed(reader, "has a value without content");
	return 0;
}

static int take_asset(struct entry_reader *reader)
{
	struct bytes bytes = { 0 };
	char name[MAX_ASSET_NAME + 1];

	TRY(take_text(reader, name, sizeof(name)));
	TRY(take_range(reader, &bytes));
	if (!bytes_exist(&bytes))
		return entries_malformed(reader, "has an asset without content");
	return catalog_add_asset(reader->catalog, name, &bytes, reader->err);
}

static int take_list(struct entry_reader *reader, int (*take_entry)(struct entry_reader *))
{
	size_t count;

	TRY(entries_take_count(reader, &count));
	while (count--)
		TRY(take_entry(reader));
	return 0;
}

int entries_take(struct entry_reader *reader)
{
	TRY(take_list(reader, take_tensor));
	TRY(take_list(reader, take_value));
	return take_list(reader, take_asset);
}

struct entry_order entries_order(const struct entry_reader *reader)
{
	return (struct entry_order){ reader->tensors.items, reader->values.items,
				     reader->tensors.count, reader->values.count };
}
