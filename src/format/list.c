/* Files that the caller names one by one, read as one checkpoint. */
#include "format/list.h"

#include "format/compare.h"
#include "format/index.h"

static int scan_file(struct catalog *catalog, const struct format *format, const char *path,
		     struct shard *shard, struct ckptfs_error *err)
{
	CLEANUP(io_free) struct io io = { 0 };

	TRY(catalog_add_file(catalog, path, FILE_METADATA, &shard->file, &io, err));
	shard->io = &io;
	return format->read_shard(catalog, shard, err);
}

int list_scan(struct catalog *catalog, const struct format *format, const struct string_list *paths,
	      struct string_list *repeating, struct ckptfs_error *err)
{
	for (size_t i = 0; i < paths->count; i++) {
		struct repeats repeats = { catalog, false };
		const char *path = paths->items[i];

		if (table_get(&catalog->file_paths, path, strlen(path)))
			continue;
		TRY(scan_file(catalog, format, path, &(struct shard){ .repeats = &repeats }, err));
		if (repeats.found && string_list_add(repeating, path))
			return error_no_memory(err);
	}
	return 0;
}

/* 1 if two tensors of one chunk each are stored as the same bytes. */
static int copies_match(const struct tensor *a, const struct tensor *b, struct ckptfs_error *err)
{
	CLEANUP(comparer_close) struct comparer comparer = { 0 };
	const struct layout *left, *right;
	uint64_t reach;

	if (!tensor_is_like(a, b->stored, b->ndim, b->shape) || a->chunks.count != b->chunks.count)
		return 0;
	if (!a->chunks.count)
		return 1;
	left = a->chunks.items->layout;
	right = b->chunks.items->layout;
	if (left->store->codec || right->store->codec || left->fixups != right->fixups ||
	    memcmp(left->strides, right->strides, (size_t)a->ndim * sizeof(int64_t)) != 0 ||
	    strides_reach(a->stored, a->ndim, a->chunks.items->size, left->strides, &reach) < 0)
		return 0;
	return items_match(&comparer, &a->chunks.items->item, &b->chunks.items->item, reach, err);
}

static bool has_part_in(const struct tensor *tensor, const char *path)
{
	for (size_t i = 0; i < tensor->chunks.count; i++)
		if (!strcmp(tensor->chunks.items[i].item.store->file->path, path))
			return true;
	return false;
}

int list_check_repeats(const struct catalog *catalog, const struct format *format, const char *path,
		       struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *alone = NULL;

	TRY(catalog_new(path, NULL, &alone, err));
	TRY(scan_file(alone, format, path, &(struct shard){ 0 }, err));
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *kept = catalog->tensors.items[i];
		const struct tensor *copy =
			catalog_tensor(alone, kept->stored_name, kept->stored_name_len);
		int same = !copy || has_part_in(kept, path) ? 1 : copies_match(kept, copy, err);

		TRY(same);
		if (!same)
			return tensor_error(err, EBADMSG, path, copy,
					    "%s holds a different tensor of that name; leave out "
					    "one of the files, or exclude it to read the rest",
					    kept->chunks.count ?
						    kept->chunks.items->item.store->file->path :
						    "an earlier file");
	}
	return 0;
}
