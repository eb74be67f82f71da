#include "format/safetensors/header.h"

#include <ctype.h>
#include <endian.h>

#include "format/foreign.h"

#define PREFIX_SIZE sizeof(uint64_t)

static uint64_t json_size(const uint8_t *head)
{
	uint64_t size;

	memcpy(&size, head, sizeof(size));
	return le64toh(size);
}

bool safetensors_probe(const uint8_t *head, size_t head_len, uint64_t file_size)
{
	size_t at = PREFIX_SIZE;

	(void)file_size;
	if (head_len <= PREFIX_SIZE || json_size(head) < 2 || json_size(head) > MAX_JSON_SIZE)
		return false;
	while (at < head_len && isspace(head[at]))
		at++;
	if (at < head_len && head[at++] != '{')
		return false;
	while (at < head_len && isspace(head[at]))
		at++;
	return at == head_len || head[at] == '"' || head[at] == '}';
}

static enum ckptfs_dtype dtype_named(struct json_text name)
{
	for (int i = CKPTFS_BOOL; i < DTYPE_COUNT; i++)
		if (name.data[0] == dtypes[i].name[0] && text_is(name, dtypes[i].name))
			return (enum ckptfs_dtype)i;
	return CKPTFS_DTYPE_NONE;
}

/* Returns the number of terms. The last counts `unit` values. */
static int take_terms(struct safetensors_header *header, struct json_cursor *json, int unit,
		      const int64_t **out, struct ckptfs_error *err)
{
	int64_t terms[CKPTFS_MAX_DIMS];
	int count = cursor_numbers(json, terms, CKPTFS_MAX_DIMS, err);

	TRY(count);
	if (count && __builtin_mul_overflow(terms[count - 1], unit, &terms[count - 1]))
		return error_set(err, EFBIG, "an offset overflows");
	*out = arena_copy(&header->arena, terms, (size_t)count * sizeof(*terms));
	return *out ? count : error_no_memory(err);
}

static int check_length(const struct safetensors_entry *entry, struct ckptfs_error *err)
{
	uint64_t bits = ckptfs_dtype_bits(entry->dtype);

	for (int d = 0; d < entry->ndim; d++)
		if (__builtin_mul_overflow(bits, entry->shape[d], &bits))
			return error_set(err, EFBIG, "its size overflows");
	if (entry->dtype && (bits % 8 || bits / 8 != entry->length))
		return error_set(err, EBADMSG,
				 "its shape and dtype disagree with its %" PRIu64 " bytes of data",
				 entry->length);
	return 0;
}

static int take_entry(struct safetensors_header *header, struct json_cursor *json,
		      struct safetensors_entry *entry, struct ckptfs_error *err)
{
	int64_t range[2] = { -1, -1 };
	struct json_text key;
	int rc;

	TRY(cursor_enter(json, err));
	while ((rc = cursor_key(json, &key, err)) > 0) {
		bool repeated = false;

		if (text_is(key, "dtype")) {
			repeated = entry->dtype_name.data;
			TRY(cursor_string(json, &entry->dtype_name, err));
		} else if (text_is(key, "shape")) {
			repeated = entry->shape;
			TRY(entry->ndim = take_terms(header, json, 1, &entry->shape, err));
		} else if (text_is(key, "data_offsets")) {
			repeated = range[0] >= 0;
			TRY(cursor_numbers(json, range, 2, err));
		} else {
			TRY(cursor_skip(json, err));
		}
		if (repeated)
			return error_set(err, EBADMSG, "duplicate key '%s'", key.data);
	}
	TRY(rc);
	if (!entry->dtype_name.data || !entry->shape || range[0] < 0 || range[1] < range[0])
		return error_set(err, EBADMSG,
				 "it needs a dtype, a shape and ascending data_offsets");
	entry->dtype = dtype_named(entry->dtype_name);
	entry->offset = (uint64_t)range[0];
	entry->length = (uint64_t)(range[1] - range[0]);
	return check_length(entry, err);
}

static int take_metadata(struct safetensors_header *header, struct json_cursor *json,
			 struct json_text *sharding, struct ckptfs_error *err)
{
	struct json_text key;
	int rc;

	if (cursor_peek(json) != '{')
		return cursor_skip(json, err);
	TRY(cursor_enter(json, err));
	while ((rc = cursor_key(json, &key, err)) > 0) {
		struct safetensors_note *note;

		if (text_is(key, "DCP_SHARDING_INFO")) {
			TRY(cursor_string(json, sharding, err));
		} else if (cursor_peek(json) != '"' || strlen(key.data) != key.len) {
			TRY(cursor_skip(json, err));
		} else {
			note = ARRAY_PUSH(&header->notes);
			if (!note)
				return error_no_memory(err);
			note->key = key;
			TRY(cursor_string(json, &note->value, err));
		}
	}
	return rc;
}

static int take_entries(struct safetensors_header *header, struct json_cursor *json,
			struct json_text *sharding, struct ckptfs_error *err)
{
	struct json_text name;
	int rc;

	TRY(cursor_enter(json, err));
	while ((rc = cursor_key(json, &name, err)) > 0) {
		struct safetensors_entry *entry;

		if (text_is(name, "__metadata__")) {
			TRY(take_metadata(header, json, sharding, err));
			continue;
		}
		entry = ARRAY_PUSH(&header->entries);
		if (!entry)
			return error_no_memory(err);
		entry->name = name;
		TRY(error_prefix(err, take_entry(header, json, entry, err), "tensor '%s'",
				 name.data));
	}
	return rc < 0 ? rc : cursor_finish(json, err);
}

static int compare_entries(const void *left, const void *right)
{
	const struct safetensors_entry *a = left, *b = right;

	return a->offset != b->offset ? COMPARE(a->offset, b->offset) :
					COMPARE(a->length, b->length);
}

static void sort_entries(struct safetensors_header *header)
{
	struct safetensors_entry *entries = header->entries.items;

	for (size_t i = 1; i < header->entries.count; i++) {
		if (compare_entries(&entries[i - 1], &entries[i]) > 0) {
			qsort(entries, header->entries.count, sizeof(*entries), compare_entries);
			return;
		}
	}
}

/*
 * A tensor that is named twice or lies past the end also spoils the tiling, for which its neighbour
 * is not to blame.
 */
static int refuse_tiling(struct safetensors_header *header, size_t first, uint64_t begin,
			 uint64_t end, struct ckptfs_error *err)
{
	const struct safetensors_entry *entries = header->entries.items, *entry = &entries[first];

	TRY(safetensors_index_names(header, err));
	for (size_t i = first; i < header->entries.count; i++)
		if (entries[i].offset + entries[i].length > end - begin)
			return error_set(err, EBADMSG,
					 "tensor '%s': truncated: its data ends at %" PRIu64
					 ", but the file at %" PRIu64,
					 entries[i].name.data,
					 begin + entries[i].offset + entries[i].length, end);
	if (first && begin + entry->offset < entry[-1].offset + entry[-1].length)
		return error_set(err, EBADMSG, "tensor '%s': its data overlaps that of '%s'",
				 entry->name.data, entry[-1].name.data);
	return error_set(err, EBADMSG, "tensor '%s': its data follows a gap", entry->name.data);
}

/* Makes the offsets absolute. */
static int check_tiling(struct safetensors_header *header, uint64_t begin, uint64_t end,
			struct ckptfs_error *err)
{
	uint64_t at = begin;

	for (size_t i = 0; i < header->entries.count; i++) {
		struct safetensors_entry *entry = &header->entries.items[i];

		if (begin + entry->offset != at || entry->length > end - at)
			return refuse_tiling(header, i, begin, end, err);
		entry->offset = at;
		at += entry->length;
	}
	if (at != end)
		return error_set(err, EBADMSG, "%" PRIu64 " bytes follow the last tensor",
				 end - at);
	return 0;
}

int safetensors_index_names(struct safetensors_header *header, struct ckptfs_error *err)
{
	for (size_t i = header->names.count; i < header->entries.count; i++) {
		const struct safetensors_entry *entry = &header->entries.items[i];
		int rc = table_put(&header->names, entry->name.data, entry->name.len, entry);

		if (rc == -EEXIST)
			return error_set(err, EBADMSG, "duplicate name '%s'", entry->name.data);
		if (rc < 0)
			return error_no_memory(err);
	}
	return 0;
}

static int take_start(struct safetensors_header *header, struct json_cursor *json,
		      struct safetensors_entry *entry, struct ckptfs_error *err)
{
	struct json_text key;
	int rc;

	TRY(cursor_enter(json, err));
	while ((rc = cursor_key(json, &key, err)) > 0) {
		if (!text_is(key, "saved_offsets")) {
			TRY(cursor_skip(json, err));
			continue;
		}
		/* PyTorch counts F4 in pairs here, though safetensors' shapes count values. */
		TRY(rc = take_terms(header, json, entry->dtype == CKPTFS_F4 ? 2 : 1, &entry->start,
				    err));
		if (rc != entry->ndim)
			return error_set(err, EBADMSG,
					 "tensor '%s': its saved_offsets disagree with its shape",
					 entry->name.data);
	}
	return rc;
}

static int take_sharding(struct safetensors_header *header, struct json_cursor json,
			 struct ckptfs_error *err)
{
	struct json_text name;
	int rc;

	TRY(safetensors_index_names(header, err));
	TRY(cursor_enter(&json, err));
	while ((rc = cursor_key(&json, &name, err)) > 0) {
		struct safetensors_entry *entry = table_get(&header->names, name.data, name.len);

		TRY(entry ? take_start(header, &json, entry, err) : cursor_skip(&json, err));
	}
	return rc;
}

static int parse(struct safetensors_header *header, struct json_cursor *json, uint64_t begin,
		 uint64_t end, struct ckptfs_error *err)
{
	struct json_text sharding = { 0 };

	TRY(take_entries(header, json, &sharding, err));
	sort_entries(header);
	TRY(check_tiling(header, begin, end, err));
	return sharding.data ? take_sharding(header, cursor_of(sharding), err) : 0;
}

int safetensors_read(struct safetensors_header *header, const struct source *source,
		     uint64_t offset, struct ckptfs_error *err)
{
	uint8_t head[PREFIX_SIZE + 1];
	struct json_cursor json;
	uint64_t size;

	if (offset > source->size || source->size - offset < sizeof(head))
		return refuse_content(source, "a safetensors file", err);
	TRY(source_read(source, head, sizeof(head), offset, err));
	if (head[PREFIX_SIZE] != '{' && !safetensors_probe(head, sizeof(head), source->size))
		return refuse_content(source, "a safetensors file", err);
	size = json_size(head);
	offset += PREFIX_SIZE;
	if (size <= MAX_JSON_SIZE && size > source->size - offset)
		return error_set(err, EBADMSG, "%s: truncated: it ends inside its header",
				 source->name);
	TRY(cursor_read(&json, source, offset, size, &header->arena, err));
	return error_prefix(err, parse(header, &json, offset + size, source->size, err), "%s",
			    source->name);
}

void safetensors_free(struct safetensors_header *header)
{
	free(header->notes.items);
	free(header->entries.items);
	table_free(&header->names);
	arena_free(&header->arena);
}

struct span safetensors_header_range(const uint8_t *head, size_t len, uint64_t file_size)
{
	uint64_t size = 0;

	if (len > PREFIX_SIZE && head[PREFIX_SIZE] == '{')
		memcpy(&size, head, PREFIX_SIZE);
	return (struct span){ PREFIX_SIZE, le64toh(size) < file_size ? le64toh(size) : 0, NULL };
}
