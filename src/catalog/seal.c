/* The last step of building a catalog: order and check the chunks, find ties, name the whole. */
#include <xxhash.h>

#include "catalog/build.h"
#include "catalog/chunk_index.h"
#include "catalog/select.h"

static int compare_boxes(const struct chunk *a, const struct chunk *b, int ndim)
{
	for (int d = 0; d < ndim; d++)
		if (a->start[d] != b->start[d])
			return COMPARE(a->start[d], b->start[d]);
	for (int d = 0; d < ndim; d++)
		if (a->size[d] != b->size[d])
			return COMPARE(a->size[d], b->size[d]);
	return 0;
}

/* Of replicas, the one in the lowest rank's file comes first. */
static int compare_chunks(const void *left, const void *right, void *arg)
{
	const struct chunk *a = left, *b = right;
	int order = compare_boxes(a, b, ((const struct tensor *)arg)->ndim);

	return order ? order : strverscmp(a->origin, b->origin);
}

static void sort_and_drop_replicas(struct tensor *tensor)
{
	struct chunk *chunks = tensor->chunks.items;
	size_t kept = 1;

	while (kept < tensor->chunks.count &&
	       compare_boxes(&chunks[kept - 1], &chunks[kept], tensor->ndim) < 0)
		kept++;
	if (kept >= tensor->chunks.count)
		return;
	qsort_r(chunks, tensor->chunks.count, sizeof(*chunks), compare_chunks, tensor);
	kept = 1;
	for (size_t i = 1; i < tensor->chunks.count; i++) {
		struct chunk replica;

		if (!compare_boxes(&chunks[kept - 1], &chunks[i], tensor->ndim)) {
			free(atomic_exchange(&chunks[i].layout, NULL));
			continue;
		}
		memcpy(&replica, &chunks[kept], sizeof(replica));
		memmove(&chunks[kept++], &chunks[i], sizeof(replica));
		memcpy(&chunks[i], &replica, sizeof(replica));
	}
	tensor->replica_count = tensor->chunks.count - kept;
	tensor->chunks.count = kept;
}

/* The usual case, in which no search for overlaps is needed. */
static bool is_stacked(const struct tensor *tensor)
{
	const struct chunk *chunks = tensor->chunks.items;

	for (int d = 0; d < tensor->ndim; d++) {
		size_t i = 1;

		while (i < tensor->chunks.count &&
		       chunks[i].start[d] >= chunks[i - 1].start[d] + chunks[i - 1].size[d])
			i++;
		if (i >= tensor->chunks.count)
			return true;
	}
	return false;
}

struct overlap {
	const struct chunk *first, *second;
};

static int note_overlap(void *arg, struct chunk *chunk)
{
	struct overlap *overlap = arg;

	overlap->second = chunk;
	return chunk != overlap->first;
}

static int refuse_overlaps(const struct catalog *catalog, const struct tensor *tensor,
			   struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf text = { 0 };

	for (size_t i = 0; i < tensor->chunks.count; i++) {
		const struct chunk *chunk = &tensor->chunks.items[i];
		struct overlap overlap = { chunk, NULL };

		if (!chunk_index_find(tensor, chunk->start, chunk->size, note_overlap, &overlap))
			continue;
		box_format(&text, tensor->ndim, chunk->start, chunk->size);
		buf_printf(&text, " in %s and ", chunk->origin);
		box_format(&text, tensor->ndim, overlap.second->start, overlap.second->size);
		TRY(buf_check(&text, err));
		return tensor_error(err, EBADMSG, catalog->path, tensor, "chunks %s in %s overlap",
				    text.data, overlap.second->origin);
	}
	return 0;
}

int tensor_seal(struct catalog *catalog, struct tensor *tensor, struct ckptfs_error *err)
{
	uint64_t held = 0;

	if (tensor->sealed)
		return 0;
	sort_and_drop_replicas(tensor);
	if (chunk_index_build(tensor, &catalog->arena))
		return error_no_memory(err);
	if (!is_stacked(tensor))
		TRY(refuse_overlaps(catalog, tensor, err));
	/* The chunks are disjoint, so the sum of their volumes is that of their union. */
	for (size_t i = 0; i < tensor->chunks.count; i++)
		held += box_volume(tensor->ndim, tensor->chunks.items[i].size);
	tensor->has_holes = held != box_volume(tensor->ndim, tensor->shape);
	tensor->sealed = true;
	return 0;
}

/* Appends all that decides a tensor's bytes; false if some of that is not known yet. */
static bool describe_storage(const struct tensor *tensor, struct buf *out)
{
	size_t terms = (size_t)tensor->ndim * sizeof(int64_t);
	int kind[] = { (int)tensor->dtype, (int)tensor->stored, tensor->ndim };

	buf_add(out, kind, sizeof(kind));
	buf_add(out, tensor->shape, terms);
	for (size_t i = 0; i < tensor->chunks.count; i++) {
		const struct chunk *chunk = &tensor->chunks.items[i];
		const struct layout *layout = chunk->layout;

		if (!layout)
			return false;
		buf_add(out, (uint64_t[]){ layout->store->key, layout->offset, layout->fixups },
			3 * sizeof(uint64_t));
		buf_add(out, layout->strides, terms);
		buf_add(out, chunk->start, terms);
		buf_add(out, chunk->size, terms);
	}
	return tensor->chunks.count;
}

/* The usual case, in which no two tensors can be tied: they run through each file in turn. */
static bool is_in_file_order(const struct catalog *catalog)
{
	const struct layout *before = NULL;
	size_t file = 0;

	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];
		const struct layout *layout =
			tensor->chunks.count ? tensor->chunks.items->layout : NULL;

		if (!layout)
			continue;
		if (before && layout->store == before->store) {
			if (layout->offset <= before->offset)
				return false;
		} else {
			while (file < catalog->files.count &&
			       &catalog->files.items[file]->file != layout->store->file)
				file++;
			if (file++ == catalog->files.count)
				return false;
		}
		before = layout;
	}
	return true;
}

static int find_ties(struct catalog *catalog, struct ckptfs_error *err)
{
	CLEANUP(table_free) struct table seen = { 0 };
	CLEANUP(arena_free) struct arena keys = { 0 };
	CLEANUP(buf_free) struct buf storage = { 0 };

	for (size_t i = 0; i < catalog->tensors.count; i++) {
		struct tensor *tensor = catalog->tensors.items[i];
		void *key;
		int rc;

		storage.len = 0;
		if (!describe_storage(tensor, &storage))
			continue;
		TRY(buf_check(&storage, err));
		key = arena_copy(&keys, storage.data, storage.len);
		rc = key ? table_put(&seen, key, storage.len, tensor) : -ENOMEM;
		if (rc == -EEXIST)
			tensor->tied_to = table_get(&seen, key, storage.len);
		else if (rc < 0)
			return error_no_memory(err);
	}
	return 0;
}

int catalog_seal(struct catalog *catalog, const struct ckptfs_options *options,
		 struct ckptfs_error *err)
{
	uint64_t hash = 0;

	if (options)
		TRY(catalog_select(catalog, options, err));
	for (size_t i = 0; i < catalog->tensors.count; i++)
		TRY(tensor_seal(catalog, catalog->tensors.items[i], err));
	for (size_t i = 0; i < catalog->files.count; i++)
		hash = XXH3_64bits_withSeed(&catalog->files.items[i]->file.id,
					    sizeof(struct file_id), hash);
	catalog->generation = hash >> 11 | 1;
	return is_in_file_order(catalog) ? 0 : find_ties(catalog, err);
}
