#include "catalog/build.h"

#include <limits.h>

#include "catalog/nesting.h"

static const int64_t origin[CKPTFS_MAX_DIMS];

int catalog_new(const char *path, const struct file_guard *guard, struct catalog **out,
		struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *catalog = calloc(1, sizeof(*catalog));

	if (!catalog)
		return error_no_memory(err);
	catalog->path = arena_copy(&catalog->arena, path, strlen(path));
	if (!catalog->path)
		return error_no_memory(err);
	if (guard)
		catalog->guard = *guard;
	*out = TAKE(catalog);
	return 0;
}

/* Appends a pointer to one of the catalog's arrays, and yields whether there was memory. */
#define APPEND(array, pointer)                                      \
	({                                                          \
		__typeof__((array)->items) at_ = ARRAY_PUSH(array); \
		if (at_)                                            \
			*at_ = (pointer);                           \
		at_ != NULL;                                        \
	})

static int record_file(struct catalog *catalog, const char *path, enum file_role role,
		       struct catalog_file **out, struct io *io, struct ckptfs_error *err)
{
	const struct file_guard *guard = &catalog->guard;
	struct catalog_file *entry = arena_alloc(&catalog->arena, sizeof(*entry));

	path = arena_copy(&catalog->arena, path, strlen(path));
	if (!entry || !path)
		return error_no_memory(err);
	if (guard->check)
		TRY(guard->check(guard->arg, path, NULL, err));
	TRY(file_find(&entry->file, path, io, err));
	if (guard->check)
		TRY(guard->check(guard->arg, path, &entry->file, err));
	if (table_put(&catalog->file_paths, path, strlen(path), entry) ||
	    !APPEND(&catalog->files, entry))
		return error_no_memory(err);
	entry->role = role;
	catalog->file_bytes += entry->file.id.size;
	store_init(&entry->store, &entry->file, NULL, 0, entry->file.id.size);
	*out = entry;
	return 0;
}

int catalog_add_file(struct catalog *catalog, const char *path, enum file_role role,
		     struct catalog_file **out, struct io *io, struct ckptfs_error *err)
{
	CLEANUP(io_free) struct io own = { 0 };

	*out = table_get(&catalog->file_paths, path, strlen(path));
	return *out ? 0 : record_file(catalog, path, role, out, io ?: &own, err);
}

static int copy_new_name(struct catalog *catalog, const char *where, const char **name, size_t len,
			 struct ckptfs_error *err)
{
	if (len > MAX_NAME_LEN)
		return error_set(err, EFBIG,
				 "%s: the name '%.40s...' is longer than %" PRIu64 " bytes", where,
				 *name, MAX_NAME_LEN);
	*name = arena_copy(&catalog->arena, *name, len);
	if (!*name)
		return error_no_memory(err);
	if (catalog_tensor(catalog, *name, len) || catalog_value(catalog, *name, len))
		return error_set(err, EBADMSG, "%s: duplicate name '%s'", where, *name);
	return 0;
}

static struct tensor *new_tensor(struct catalog *catalog, const char *name, size_t len,
				 enum ckptfs_dtype dtype, int ndim, const int64_t *shape)
{
	struct tensor *tensor = arena_alloc(&catalog->arena, sizeof(*tensor));

	shape = arena_copy(&catalog->arena, shape, (size_t)ndim * sizeof(*shape));
	if (!tensor || !shape || !APPEND(&catalog->owned, tensor))
		return NULL;
	*tensor = (struct tensor){ .name = name,
				   .name_len = len,
				   .stored_name = name,
				   .stored_name_len = len,
				   .dtype = dtype,
				   .stored = dtype,
				   .ndim = ndim,
				   .shape = shape,
				   .tied_to = tensor };
	return tensor;
}

static int check_shape(const char *where, const struct tensor *tensor, struct ckptfs_error *err)
{
	uint64_t values = 1, bound = 1; /* the bound treats an empty dimension as 1 */

	for (int d = 0; d < tensor->ndim; d++) {
		if (tensor->shape[d] < 0)
			return tensor_error(err, EBADMSG, where, tensor,
					    "its shape has a negative size");
		if (__builtin_mul_overflow(bound, (uint64_t)MAX(tensor->shape[d], 1), &bound) ||
		    bound > MAX_TENSOR_BYTES / dtypes[tensor->dtype].cell_size)
			return tensor_error(err, EFBIG, where, tensor,
					    "its size overflows the limit of 2^50 bytes");
		values *= (uint64_t)tensor->shape[d];
	}
	if (values % dtypes[tensor->dtype].cell_values)
		return tensor_error(err, EBADMSG, where, tensor,
				    "%" PRIu64 " values of %s do not fill whole bytes", values,
				    dtypes[tensor->dtype].name);
	return 0;
}

int catalog_add_tensor(struct catalog *catalog, const char *where, const char *name, size_t len,
		       enum ckptfs_dtype dtype, int ndim, const int64_t *shape, struct tensor **out,
		       struct ckptfs_error *err)
{
	struct tensor *tensor;

	TRY(copy_new_name(catalog, where, &name, len, err));
	if (!ckptfs_dtype_name(dtype))
		return error_set(err, ENOTSUP, "%s: tensor '%s': unknown dtype", where, name);
	if (ndim < 0 || ndim > CKPTFS_MAX_DIMS)
		return error_set(err, EFBIG, "%s: tensor '%s': it has more than %d dimensions",
				 where, name, CKPTFS_MAX_DIMS);
	tensor = new_tensor(catalog, name, len, dtype, ndim, shape);
	if (!tensor)
		return error_no_memory(err);
	TRY(check_shape(where, tensor, err));
	tensor->index = tensor->stored_index = catalog->tensors.count;
	if (!APPEND(&catalog->tensors, tensor) ||
	    table_put(&catalog->tensor_names, name, len, tensor))
		return error_no_memory(err);
	*out = tensor;
	return 0;
}

int catalog_derive_tensor(struct catalog *catalog, const char *name, const struct tensor *like,
			  int ndim, const int64_t *shape, struct tensor **out,
			  struct ckptfs_error *err)
{
	name = arena_copy(&catalog->arena, name, strlen(name));
	*out = name ? new_tensor(catalog, name, strlen(name), like->stored, ndim, shape) : NULL;
	if (!*out)
		return error_no_memory(err);
	(*out)->dtype = like->dtype;
	(*out)->stored_name = like->stored_name;
	(*out)->stored_name_len = like->stored_name_len;
	(*out)->is_cut = true;
	(*out)->nesting = FLAT_NESTING;
	return 0;
}

int catalog_add_value(struct catalog *catalog, const char *where, const char *name, size_t len,
		      struct value **out, struct ckptfs_error *err)
{
	struct value *value;

	TRY(copy_new_name(catalog, where, &name, len, err));
	value = arena_alloc(&catalog->arena, sizeof(*value));
	if (!value)
		return error_no_memory(err);
	*value = (struct value){ .name = name, .name_len = len, .index = catalog->values.count };
	if (!APPEND(&catalog->values, value) || table_put(&catalog->value_names, name, len, value))
		return error_no_memory(err);
	*out = value;
	return 0;
}

static bool stays_in_folder(const char *name)
{
	for (const char *step = name;; step++) {
		size_t len = strcspn(step, "/");

		if (len > NAME_MAX || (len <= 2 && strspn(step, ".") == len))
			return false;
		step += len;
		if (!*step)
			return step - name <= MAX_ASSET_NAME;
	}
}

int catalog_add_asset(struct catalog *catalog, const char *name, const struct bytes *bytes,
		      struct ckptfs_error *err)
{
	const struct chunk *chunk = bytes->stored ? bytes->stored->chunks.items : NULL;
	struct asset *asset;

	if (!stays_in_folder(name))
		return error_set(err, EBADMSG, "%s: asset '%s' is not a plain name inside a folder",
				 catalog->path, name);
	if (catalog_asset(catalog, name))
		return 0;
	asset = arena_alloc(&catalog->arena, sizeof(*asset));
	name = arena_copy(&catalog->arena, name, strlen(name));
	if (!asset || !name || !APPEND(&catalog->assets, asset) ||
	    table_put(&catalog->asset_names, name, strlen(name), asset))
		return error_no_memory(err);
	*asset = (struct asset){ name, *bytes, chunk ? chunk->item.store->file : NULL };
	return 0;
}

static bool store_holds(const struct store *store, uint64_t offset, uint64_t length)
{
	return offset <= store->size && length <= store->size - offset;
}

static int truncated(const struct tensor *tensor, const struct store *store, uint64_t offset,
		     uint64_t length, struct ckptfs_error *err)
{
	return tensor_error(err, EBADMSG, store->file->path, tensor,
			    "truncated: %" PRIu64 " bytes at %" PRIu64
			    " run past the end, at %" PRIu64,
			    length, offset, store->size);
}

int catalog_add_chunk(struct catalog *catalog, struct tensor *tensor, const int64_t *start,
		      const int64_t *size, const struct item *item, struct chunk **out,
		      struct ckptfs_error *err)
{
	const char *where = item->store->file->path;
	size_t terms = (size_t)tensor->ndim * sizeof(*start);
	struct chunk *chunk;

	*out = NULL;
	if (!box_volume(tensor->ndim, size ? size : tensor->shape))
		return 0;
	if (size && tensor->ndim) {
		int last = tensor->ndim - 1, group = dtypes[tensor->stored].cell_values;
		char *box;

		if (!box_fits(tensor->ndim, start, size, tensor->shape))
			return tensor_error(err, EBADMSG, where, tensor,
					    "a chunk lies outside its shape");
		if ((start[last] % group || size[last] % group || tensor_is_ragged(tensor)) &&
		    memcmp(size, tensor->shape, terms) != 0)
			return tensor_error(err, ENOTSUP, where, tensor, "a chunk splits a byte");
		box = arena_alloc(&catalog->arena, 2 * terms);
		if (!box)
			return error_no_memory(err);
		start = memcpy(box, start, terms);
		size = memcpy(box + terms, size, terms);
	} else {
		start = origin;
		size = tensor->shape;
	}
	if (!store_holds(item->store, item->offset, item->length))
		return truncated(tensor, item->store, item->offset, item->length, err);
	chunk = ARRAY_PUSH(&tensor->chunks);
	if (!chunk)
		return error_no_memory(err);
	chunk->start = start;
	chunk->size = size;
	chunk->item = *item;
	chunk->origin = file_name(item->store->file);
	*out = chunk;
	return 0;
}

int chunk_place(const struct tensor *tensor, struct chunk *chunk, const struct store *store,
		uint64_t offset, uint64_t room, const int64_t *strides, unsigned fixups,
		struct ckptfs_error *err)
{
	uint64_t reach = dtype_bytes(tensor->stored, box_volume(tensor->ndim, chunk->size));
	struct layout *layout, *none = NULL;

	if (tensor_is_ragged(tensor))
		strides = NULL;
	if ((strides &&
	     strides_reach(tensor->stored, tensor->ndim, chunk->size, strides, &reach)) ||
	    reach > room)
		return tensor_error(
			err, EBADMSG, store->file->path, tensor,
			"its size and strides reach past its storage of %" PRIu64 " bytes", room);
	if (!store_holds(store, offset, reach))
		return truncated(tensor, store, offset, reach, err);
	layout = malloc(sizeof(*layout) + (size_t)tensor->ndim * sizeof(*layout->strides));
	if (!layout)
		return error_no_memory(err);
	layout->store = store;
	layout->offset = offset;
	layout->fixups = fixups;
	dense_strides(tensor->stored, tensor->ndim, chunk->size, layout->strides);
	/* The stride of a dimension of size 1 is arbitrary, so it keeps the harmless dense one. */
	for (int d = 0; strides && d < tensor->ndim; d++)
		if (cells_along(tensor->stored, tensor->ndim, d, chunk->size[d]) > 1)
			layout->strides[d] = strides[d];
	if (!atomic_compare_exchange_strong(&chunk->layout, &none, layout))
		free(layout);
	return 0;
}

int catalog_store_bytes(struct catalog *catalog, const struct store *store, uint64_t offset,
			uint64_t size, struct bytes *out, struct ckptfs_error *err)
{
	struct item item = { store, offset, size, 0 };
	struct tensor *tensor;
	struct chunk *chunk;

	if (!store_holds(store, offset, size))
		return error_set(err, EBADMSG,
				 "%s: truncated: %" PRIu64 " bytes at %" PRIu64 " run past the end",
				 store->file->path, size, offset);
	tensor = new_tensor(catalog, "", 0, CKPTFS_U8, 1, &(int64_t){ (int64_t)size });
	if (!tensor)
		return error_no_memory(err);
	TRY(catalog_add_chunk(catalog, tensor, NULL, NULL, &item, &chunk, err));
	if (chunk)
		TRY(chunk_place(tensor, chunk, store, offset, size, NULL, 0, err));
	*out = (struct bytes){ .stored = tensor, .size = size };
	return 0;
}
