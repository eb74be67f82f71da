/* safetensors: one file, shards with or without an index, and the files of DCP's ranks. */
#include "catalog/nesting.h"
#include "format/faults.h"
#include "format/index.h"
#include "format/safetensors/folder.h"
#include "format/safetensors/metadata.h"

static int add_chunk(struct catalog *catalog, struct tensor *tensor, const struct store *store,
		     const struct safetensors_entry *entry, struct ckptfs_error *err)
{
	struct item item = { store, entry->offset, entry->length, 0 };
	struct chunk *chunk;

	TRY(catalog_add_chunk(catalog, tensor, entry->start, entry->start ? entry->shape : NULL,
			      &item, &chunk, err));
	return chunk ? chunk_place(tensor, chunk, store, item.offset, item.length, NULL, 0, err) :
		       0;
}

/* No file stores the shape of a tensor in parts: it grows to hold each part as that is found. */
static int grow_tensor(struct catalog *catalog, const char *where,
		       const struct safetensors_entry *entry, struct tensor **out,
		       struct ckptfs_error *err)
{
	struct tensor *tensor = catalog_tensor(catalog, entry->name.data, entry->name.len);
	int64_t shape[CKPTFS_MAX_DIMS], bytes = dtypes[entry->dtype].cell_size;

	if (tensor && (tensor->stored != entry->dtype || tensor->ndim != entry->ndim))
		return tensor_error(err, EBADMSG, where, tensor,
				    "its parts disagree in dtype or dimensions");
	for (int d = 0; d < entry->ndim; d++) {
		bool overflows =
			__builtin_add_overflow(entry->start[d], entry->shape[d], &shape[d]);

		shape[d] = MAX(shape[d], tensor ? tensor->shape[d] : 0);
		if (overflows || __builtin_mul_overflow(bytes, MAX(shape[d], 1), &bytes) ||
		    (uint64_t)bytes > MAX_TENSOR_BYTES)
			return error_set(err, EFBIG, "%s: tensor '%s': its size overflows", where,
					 entry->name.data);
	}
	if (!tensor)
		return catalog_add_tensor(catalog, where, entry->name.data, entry->name.len,
					  entry->dtype, entry->ndim, shape, out, err);
	/* A copy, since a chunk that spanned the whole tensor may point at the old shape. */
	tensor->shape = arena_copy(&catalog->arena, shape, (size_t)entry->ndim * sizeof(*shape));
	*out = tensor;
	return tensor->shape ? 0 : error_no_memory(err);
}

static int add_entry(struct catalog *catalog, const struct catalog_file *file,
		     const struct safetensors_entry *entry, struct ckptfs_error *err)
{
	const char *where = file->file.path;
	struct tensor *tensor;

	if (!entry->dtype) {
		struct ckptfs_error fault;

		error_format(&fault, ENOTSUP, "unknown dtype '%s'", entry->dtype_name.data);
		return unsupported_add(catalog, where, entry->name.data, entry->name.len, &fault,
				       err);
	}
	TRY(entry->start ?
		    grow_tensor(catalog, where, entry, &tensor, err) :
		    catalog_add_tensor(catalog, where, entry->name.data, entry->name.len,
				       entry->dtype, entry->ndim, entry->shape, &tensor, err));
	tensor->nesting = FLAT_NESTING;
	return add_chunk(catalog, tensor, &file->store, entry, err);
}

static int read_shard(struct catalog *catalog, const struct shard *shard, struct ckptfs_error *err)
{
	CLEANUP(safetensors_free) struct safetensors_header header = { 0 };
	struct source source = source_of_file(&shard->file->file, shard->io);
	bool in_parts = safetensors_is_rank_shard(file_name(&shard->file->file));

	TRY(safetensors_read(&header, &source, 0, err));
	for (size_t i = 0; i < header.entries.count; i++) {
		const struct safetensors_entry *entry = &header.entries.items[i];

		/* An index names one file for a tensor, however many hold parts of it. */
		if (shard_claim(shard, entry->name.data, entry->name.len) || in_parts)
			TRY(add_entry(catalog, shard->file, entry, err));
	}
	return in_parts ? 0 : safetensors_keep_metadata(catalog, &header, err);
}

static int scan(struct catalog *catalog, const struct string_list *members,
		struct ckptfs_error *err)
{
	if (members)
		TRY(safetensors_check_numbers(catalog->path, members, err));
	else if (safetensors_is_rank_shard(basename(catalog->path)))
		return error_set(err, ENOTSUP,
				 "%s: it holds one rank's parts of the tensors; name its folder",
				 catalog->path);
	return shards_scan(catalog, members, read_shard, err);
}

/*
 * Whether the parts end before the tensor can have. They are equal, and cutting it over a mesh of
 * `ranks`, or over a part of that mesh, gives another number of them.
 */
static bool stops_short(const struct tensor *tensor, size_t ranks)
{
	size_t parts = tensor->chunks.count;

	if (parts < 2 || ranks % parts == 0)
		return false;
	for (int d = 0; d < tensor->ndim; d++) {
		uint64_t size = (uint64_t)tensor->chunks.items[0].size[d];

		if ((uint64_t)tensor->shape[d] == size * parts)
			return size >= ranks; /* smaller ones can leave the last ranks empty */
	}
	return false;
}

/* A tensor in parts has no recorded shape, so without its last file it would look smaller. */
static int check_last_parts(const struct catalog *catalog, struct ckptfs_error *err)
{
	size_t ranks = 0;

	for (size_t i = 0; i < catalog->owned.count; i++)
		ranks = MAX(ranks, catalog->owned.items[i]->chunks.count);
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];
		CLEANUP(buf_free) struct buf next = { 0 };
		const char *last;
		unsigned long rank;
		char *rest;

		if (!stops_short(tensor, ranks))
			continue;
		last = tensor->chunks.items[tensor->chunks.count - 1].origin;
		if (!safetensors_is_rank_shard(last))
			continue;
		rank = strtoul(last + strlen("shard-"), &rest, 10);
		buf_printf(&next, "%s/shard-%05lu%s", catalog->path, rank + 1, rest);
		TRY(buf_check(&next, err));
		if (!path_exists(next.data))
			return tensor_error(err, EINPROGRESS, next.data, tensor,
					    "the file is missing, and with it the last parts");
	}
	return 0;
}

const struct format format_safetensors = {
	.name = "safetensors",
	.probe_file = safetensors_probe,
	.probe_folder = safetensors_probe_folder,
	.suffixes = { ".safetensors" },
	.owns_suffixes = true,
	.shard_suffix = ".safetensors",
	.scan = scan,
	.read_shard = read_shard,
	.after_head = safetensors_header_range,
	.check_selected = check_last_parts,
};
