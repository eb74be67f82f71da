#include "format/dcp/metadata.h"

#include <fnmatch.h>
#include <stdio.h>

#include "catalog/nesting.h"
#include "format/dcp/item.h"
#include "format/dcp/zstd_item.h"
#include "format/faults.h"
#include "format/folder.h"
#include "format/foreign.h"
#include "format/safetensors/header.h"
#include "format/torch/tensor.h"

struct data_file {
	struct catalog_file *file;
	bool is_short;
	/* With safetensors items, the file ends in one safetensors file. */
	struct safetensors_header header;
	bool has_header;
};

/* One entry of storage_data. */
struct stored {
	struct data_file *file;
	uint64_t offset, length;
	pickle_ref start; /* absent for a value */
	enum dcp_item_kind kind;
};

/* One entry of state_dict_metadata, and the items stored under its name. */
struct entry {
	const char *name;
	size_t name_len;
	pickle_ref description;
	bool has_path; /* even if it is of no use */
	const char *nesting;
	ARRAY(struct stored) items;
};

struct scan {
	struct catalog *catalog;
	const struct pickle *pickle;
	const char *where;
	struct ranks *ranks; /* NULL unless the metadata is one rank's */
	struct entry *entries;
	size_t entry_count, box_count;
	ARRAY(struct data_file *) files;
	struct table entry_names, file_names;
	struct arena arena;
	struct ckptfs_error *err;
};

static void scan_free(struct scan *scan)
{
	for (size_t i = 0; i < scan->entry_count; i++)
		free(scan->entries[i].items.items);
	for (size_t i = 0; i < scan->files.count; i++)
		safetensors_free(&scan->files.items[i]->header);
	free(scan->files.items);
	table_free(&scan->entry_names);
	table_free(&scan->file_names);
	arena_free(&scan->arena);
}

static int refuse(const struct scan *scan, const struct entry *entry, const char *why)
{
	return error_set(scan->err, EBADMSG, "%s: tensor '%s': %s", scan->where, entry->name, why);
}

static int list_entries(struct scan *scan, struct pickle_items pairs)
{
	scan->entries = arena_alloc(&scan->arena, pairs.count / 2 * sizeof(*scan->entries));
	if (!scan->entries)
		return error_no_memory(scan->err);
	for (size_t i = 0; i < pairs.count; i += 2) {
		struct entry *entry = &scan->entries[scan->entry_count++];
		int rc;

		entry->name = pickle_string(scan->pickle, pairs.at[i]);
		entry->name_len = pickle_count(scan->pickle, pairs.at[i]);
		entry->description = pairs.at[i + 1];
		if (!entry->name)
			return error_set(scan->err, EBADMSG, "%s: a name is no string",
					 scan->where);
		rc = table_put(&scan->entry_names, entry->name, entry->name_len, entry);
		if (rc < 0)
			return rc == -EEXIST ? refuse(scan, entry, "duplicate name") :
					       error_no_memory(scan->err);
	}
	return 0;
}

/* Yields false unless the keys, joined by dots, are the entry's name. */
static bool spell_path(const struct pickle *pickle, const struct entry *entry, pickle_ref path,
		       struct buf *nesting)
{
	struct pickle_items keys = pickle_items(pickle, path);
	size_t at = 0;

	for (size_t i = 0; i < keys.count; i++) {
		const char *text = pickle_string(pickle, keys.at[i]);
		size_t len = pickle_count(pickle, keys.at[i]);
		char digits[24];
		int64_t index;

		if (pickle_int(pickle, keys.at[i], &index))
			len = (size_t)snprintf(digits, sizeof(digits), "%" PRId64, index);
		else if (!text)
			return false;
		if (at + len > entry->name_len ||
		    memcmp(entry->name + at, text ?: digits, len) != 0 ||
		    (at + len < entry->name_len && entry->name[at + len] != '.'))
			return false;
		/* DCP turns each dict's keys into strings, so a number is a place in a list. */
		nesting_add_step(nesting, text ? STEP_UNTYPED : STEP_LIST, NULL, entry->name + at,
				 len);
		at += len + 1;
	}
	return at == entry->name_len + 1;
}

/* The default planner's data maps each name to its keys. Another planner's may be anything. */
static int take_paths(struct scan *scan, struct pickle_items pairs)
{
	CLEANUP(buf_free) struct buf nesting = { 0 };

	for (size_t i = 0; i < pairs.count; i += 2) {
		const char *name = pickle_string(scan->pickle, pairs.at[i]);
		struct entry *entry = name ? table_get(&scan->entry_names, name,
						       pickle_count(scan->pickle, pairs.at[i])) :
					     NULL;

		nesting.len = 0;
		if (!entry || entry->has_path)
			continue;
		entry->has_path = true;
		if (!spell_path(scan->pickle, entry, pairs.at[i + 1], &nesting))
			continue;
		TRY(buf_check(&nesting, scan->err));
		TRY(catalog_keep_nesting(scan->catalog, nesting.data, nesting.len, &entry->nesting,
					 scan->err));
	}
	return 0;
}

static int find_file(struct scan *scan, const char *name, size_t len, struct data_file **out)
{
	struct data_file **slot;

	*out = table_get(&scan->file_names, name, len);
	if (*out)
		return 0;
	*out = arena_alloc(&scan->arena, sizeof(**out));
	slot = *out ? ARRAY_PUSH(&scan->files) : NULL;
	if (!slot)
		return error_no_memory(scan->err);
	*slot = *out;
	if (table_put(&scan->file_names, name, len, *out))
		return error_no_memory(scan->err);
	return folder_add_file(scan->catalog, name, FILE_DATA, &(*out)->file, NULL, scan->err);
}

static void free_stores(void *stores)
{
	zstd_stores_free(stores);
}

/* PyTorch reads every minor version alike. */
static bool is_zstd(const char *descriptor)
{
	return !strcmp(descriptor, "stream.zstd/1") || !fnmatch("stream.zstd/1.*", descriptor, 0);
}

static int take_transforms(struct scan *scan, pickle_ref transforms, struct stored *item)
{
	struct pickle_items names = pickle_items(scan->pickle, transforms);

	for (size_t i = 0; i < names.count; i++)
		if (i || !is_zstd(pickle_string(scan->pickle, names.at[i]) ?: ""))
			return error_set(scan->err, ENOTSUP, "the transform '%s' is not supported",
					 pickle_string(scan->pickle, names.at[i]) ?: "");
	item->kind = names.count ? DCP_ZSTD : DCP_ZIP;
	if (!names.count || scan->catalog->state)
		return 0;
	scan->catalog->free_state = free_stores;
	scan->catalog->state = zstd_stores_new();
	return scan->catalog->state ? 0 : error_no_memory(scan->err);
}

/* If it is only truncated, the catalog will say so and name the tensor. */
static int explain_short_file(struct data_file *data, struct ckptfs_error *err)
{
	const struct file *file = &data->file->file;
	CLEANUP(io_free) struct io io = { 0 };
	struct source source;

	if (data->is_short)
		return 0;
	data->is_short = true;
	source = source_of_file(file, &io);
	return refuse_stand_in(&source, "DCP data", err);
}

static int add_item(struct scan *scan, struct entry *entry, pickle_ref index, pickle_ref info)
{
	const struct pickle *pickle = scan->pickle;
	pickle_ref path = pickle_field(pickle, info, "relative_path");
	struct stored *item = ARRAY_PUSH(&entry->items);
	int64_t offset, length;

	if (!item)
		return error_no_memory(scan->err);
	if (!pickle_string(pickle, path) ||
	    !pickle_int(pickle, pickle_field(pickle, info, "offset"), &offset) ||
	    !pickle_int(pickle, pickle_field(pickle, info, "length"), &length) || offset < 0 ||
	    length < 0)
		return refuse(scan, entry, "an item has no valid file, offset and length");
	*item = (struct stored){ .offset = (uint64_t)offset,
				 .length = (uint64_t)length,
				 .start = pickle_field(pickle, index, "offset") };
	TRY(blame_entry(
		scan->err,
		take_transforms(scan, pickle_field(pickle, info, "transform_descriptors"), item),
		scan->where, "tensor", entry->name));
	TRY(find_file(scan, pickle_string(pickle, path), pickle_count(pickle, path), &item->file));
	return item->offset + item->length > item->file->file->store.size ?
		       explain_short_file(item->file, scan->err) :
		       0;
}

/* One pass in the pickle's own order, which is that of memory too. */
static int deal_items(struct scan *scan, struct pickle_items pairs)
{
	for (size_t i = 0; i < pairs.count; i += 2) {
		pickle_ref fqn = pickle_field(scan->pickle, pairs.at[i], "fqn");
		const char *name = pickle_string(scan->pickle, fqn);
		struct entry *entry = name ? table_get(&scan->entry_names, name,
						       pickle_count(scan->pickle, fqn)) :
					     NULL;

		if (entry)
			TRY(add_item(scan, entry, pairs.at[i], pairs.at[i + 1]));
	}
	return 0;
}

static int compare_starts(const struct pickle *pickle, pickle_ref left, pickle_ref right)
{
	struct pickle_items a = pickle_items(pickle, left), b = pickle_items(pickle, right);

	for (size_t d = 0; d < MIN(MIN(a.count, b.count), CKPTFS_MAX_DIMS); d++) {
		int64_t x = -1, y = -1;

		pickle_int(pickle, a.at[d], &x);
		pickle_int(pickle, b.at[d], &y);
		if (x != y)
			return COMPARE(x, y);
	}
	return COMPARE(a.count, b.count);
}

static int compare_items(const void *a, const void *b, void *pickle)
{
	return compare_starts(pickle, ((const struct stored *)a)->start,
			      ((const struct stored *)b)->start);
}

static bool items_ascend(const struct scan *scan, const struct entry *entry)
{
	for (size_t i = 1; i < entry->items.count; i++)
		if (compare_items(&entry->items.items[i - 1], &entry->items.items[i],
				  (void *)scan->pickle) >= 0)
			return false;
	return true;
}

static int sort_items(const struct scan *scan, struct entry *entry)
{
	if (items_ascend(scan, entry))
		return 0;
	qsort_r(entry->items.items, entry->items.count, sizeof(struct stored), compare_items,
		(void *)scan->pickle);
	return items_ascend(scan, entry) ? 0 : refuse(scan, entry, "duplicate key in storage_data");
}

/* A binary search that looks at `guess` first. */
static const struct stored *find_item(const struct scan *scan, const struct entry *entry,
				      pickle_ref start, size_t guess)
{
	for (size_t low = 0, high = entry->items.count; low < high; guess = (low + high) / 2) {
		size_t at = MIN(guess, high - 1);
		int order = compare_starts(scan->pickle, start, entry->items.items[at].start);

		if (!order)
			return &entry->items.items[at];
		if (order < 0)
			high = at;
		else
			low = at + 1;
	}
	return NULL;
}

static int read_header(struct data_file *data, uint64_t offset, struct ckptfs_error *err)
{
	const struct file *file = &data->file->file;
	CLEANUP(io_free) struct io io = { 0 };
	struct source source = source_of_file(file, &io);

	TRY(safetensors_read(&data->header, &source, offset, err));
	data->has_header = true;
	return safetensors_index_names(&data->header, err);
}

/* The metadata gives only where the safetensors file begins. */
static int place_in_safetensors(const struct tensor *tensor, struct chunk *chunk,
				struct data_file *data, struct ckptfs_error *err)
{
	const struct store *store = &data->file->store;
	size_t terms = (size_t)tensor->ndim * sizeof(int64_t);
	const struct safetensors_entry *entry;

	if (!data->has_header)
		TRY(blame_entry(err, read_header(data, chunk->item.offset, err), store->file->path,
				"tensor", tensor->name));
	entry = table_get(&data->header.names, tensor->name, tensor->name_len);
	if (!entry || entry->dtype != tensor->stored || entry->ndim != tensor->ndim ||
	    memcmp(entry->shape, chunk->size, terms) != 0 ||
	    (entry->start && memcmp(entry->start, chunk->start, terms) != 0))
		return tensor_error(err, EBADMSG, store->file->path, tensor,
				    "the stored item disagrees with the metadata");
	chunk->item = (struct item){ store, entry->offset, entry->length, DCP_SAFETENSORS };
	return chunk_place(tensor, chunk, store, entry->offset, entry->length, NULL, 0, err);
}

static int add_chunk(const struct scan *scan, const struct entry *entry, struct tensor *tensor,
		     pickle_ref box, size_t position)
{
	const struct pickle *pickle = scan->pickle;
	pickle_ref offsets = pickle_field(pickle, box, "offsets");
	int64_t start[CKPTFS_MAX_DIMS], size[CKPTFS_MAX_DIMS];
	const struct stored *stored;
	struct chunk *chunk;
	struct item item;

	if (torch_terms_decode(pickle, offsets, tensor->stored, start, NULL) != tensor->ndim ||
	    torch_terms_decode(pickle, pickle_field(pickle, box, "sizes"), tensor->stored, size,
			       NULL) != tensor->ndim)
		return refuse(scan, entry, "a chunk's offsets or sizes do not suit its shape");
	if (!box_volume(tensor->ndim, size))
		return 0;
	stored = find_item(scan, entry, offsets, position);
	if (!stored)
		return refuse(scan, entry, "a chunk has no item in storage_data");
	item = (struct item){ &stored->file->file->store, stored->offset, stored->length,
			      stored->kind };
	TRY(catalog_add_chunk(scan->catalog, tensor, start, size, &item, &chunk, scan->err));
	/* A zip is always longer than the bytes in it. */
	if (item.kind == DCP_ZIP &&
	    item.length == dtype_bytes(tensor->stored, box_volume(tensor->ndim, size)))
		return place_in_safetensors(tensor, chunk, stored->file, scan->err);
	return 0;
}

/* Returns the number of dimensions. */
static int describe(const struct pickle *pickle, pickle_ref description, enum ckptfs_dtype *dtype,
		    int64_t *shape, struct ckptfs_error *err)
{
	pickle_ref properties = pickle_field(pickle, description, "properties");
	pickle_ref first = pickle_item(pickle, pickle_part(pickle, properties, PICKLE_STATE), 0);

	TRY(torch_dtype_decode(pickle, first, dtype, err));
	return torch_terms_decode(pickle, pickle_field(pickle, description, "size"), *dtype, shape,
				  err);
}

static int add_tensor(struct scan *scan, struct entry *entry)
{
	struct pickle_items boxes = pickle_items(
		scan->pickle, pickle_field(scan->pickle, entry->description, "chunks"));
	struct tensor *tensor;
	int64_t shape[CKPTFS_MAX_DIMS];
	struct ckptfs_error fault;
	enum ckptfs_dtype dtype;
	int ndim = describe(scan->pickle, entry->description, &dtype, shape, &fault);

	if (ndim < 0)
		return unsupported_add(scan->catalog, scan->where, entry->name, entry->name_len,
				       &fault, scan->err);
	TRY(ranks_add_tensor(scan->ranks, scan->catalog, scan->where, entry->name, entry->name_len,
			     dtype, ndim, shape, &tensor, scan->err));
	tensor->nesting = entry->nesting;
	/* A chunk takes dozens of bytes of the pickle, unless it is a reference to another. */
	scan->box_count += boxes.count;
	if (scan->box_count > scan->pickle->size / 8)
		return error_set(scan->err, EFBIG, "%s: its pickle expands past the limit",
				 scan->where);
	TRY(sort_items(scan, entry));
	for (size_t i = 0; i < boxes.count; i++)
		TRY(add_chunk(scan, entry, tensor, boxes.at[i], i));
	return 0;
}

static int add_value(struct scan *scan, const struct entry *entry)
{
	const struct stored *stored = entry->items.items;
	struct value *value =
		scan->ranks ? catalog_value(scan->catalog, entry->name, entry->name_len) : NULL;

	if (!stored)
		return error_set(scan->err, EBADMSG,
				 "%s: value '%s': it has no item in storage_data", scan->where,
				 entry->name);
	if (value && value->blob.size && stored->length &&
	    stored->offset + stored->length <= stored->file->file->store.size)
		return ranks_repeat_value(scan->ranks, value,
					  &(struct item){ &stored->file->file->store,
							  stored->offset, stored->length,
							  stored->kind },
					  scan->err);
	TRY(ranks_add_value(scan->ranks, scan->catalog, scan->where, entry->name, entry->name_len,
			    &value, scan->err));
	value->nesting = entry->nesting;
	return blame_entry(scan->err,
			   catalog_store_bytes(scan->catalog, &stored->file->file->store,
					       stored->offset, stored->length, &value->blob,
					       scan->err),
			   stored->file->file->file.path, "value", entry->name);
}

int dcp_metadata_add(struct catalog *catalog, const struct pickle *pickle, const char *where,
		     struct ranks *ranks, struct ckptfs_error *err)
{
	CLEANUP(scan_free)
	struct scan scan = {
		.catalog = catalog, .pickle = pickle, .where = where, .ranks = ranks, .err = err
	};
	pickle_ref entries = pickle_field(pickle, pickle->root, "state_dict_metadata");

	if (pickle_type(pickle, entries) != PICKLE_DICT)
		return error_set(err, EBADMSG,
				 "%s: not DCP metadata: it has no state_dict_metadata", where);
	TRY(list_entries(&scan, pickle_pairs(pickle, entries)));
	TRY(take_paths(&scan,
		       pickle_pairs(pickle, pickle_field(pickle, pickle->root, "planner_data"))));
	TRY(deal_items(&scan,
		       pickle_pairs(pickle, pickle_field(pickle, pickle->root, "storage_data"))));
	for (size_t i = 0; i < scan.entry_count; i++) {
		struct entry *entry = &scan.entries[i];

		TRY(strcmp(pickle_short_class(pickle, entry->description), "BytesStorageMetadata") ?
			    add_tensor(&scan, entry) :
			    add_value(&scan, entry));
		free(TAKE(entry->items.items));
	}
	return 0;
}
