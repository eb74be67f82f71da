#include "catalog/catalog.h"

#include <ctype.h>

#include "store/path.h"

static void tensor_free(struct tensor *tensor)
{
	for (size_t i = 0; i < tensor->chunks.count; i++)
		free(tensor->chunks.items[i].layout);
	free(tensor->chunks.items);
}

void catalog_free(struct catalog *catalog)
{
	if (!catalog)
		return;
	if (catalog->free_state)
		catalog->free_state(catalog->state);
	for (size_t i = 0; i < catalog->owned.count; i++)
		tensor_free(catalog->owned.items[i]);
	for (size_t i = 0; i < catalog->files.count; i++)
		free(catalog->files.items[i]->file.crc_log);
	free(catalog->owned.items);
	free(catalog->tensors.items);
	free(catalog->values.items);
	free(catalog->assets.items);
	string_list_free(&catalog->asset_folders);
	string_list_free(&catalog->asset_notes);
	free(catalog->files.items);
	table_free(&catalog->tensor_names);
	table_free(&catalog->value_names);
	table_free(&catalog->stored_value_names);
	table_free(&catalog->asset_names);
	table_free(&catalog->file_paths);
	table_free(&catalog->nestings);
	buf_free(&catalog->versions);
	arena_free(&catalog->arena);
	free(catalog);
}

struct tensor *catalog_tensor(const struct catalog *catalog, const char *name, size_t len)
{
	return table_get(&catalog->tensor_names, name, len);
}

struct value *catalog_value(const struct catalog *catalog, const char *name, size_t len)
{
	return table_get(&catalog->value_names, name, len);
}

struct value *catalog_stored_value(const struct catalog *catalog, const char *name)
{
	const struct table *stored = &catalog->stored_value_names;

	return table_get(stored->count ? stored : &catalog->value_names, name, strlen(name));
}

void catalog_forget_names(struct catalog *catalog)
{
	if (!catalog->stored_value_names.capacity) {
		catalog->stored_value_names = catalog->value_names;
		catalog->value_names = (struct table){ 0 };
	}
	table_free(&catalog->tensor_names);
	table_free(&catalog->value_names);
}

struct asset *catalog_asset(const struct catalog *catalog, const char *name)
{
	return table_get(&catalog->asset_names, name, strlen(name));
}

size_t shared_name_len(const char *name, size_t len)
{
	size_t end = len, mark = strlen(RANK_MARK);

	while (end && isdigit((unsigned char)name[end - 1]))
		end--;
	return end < len && end >= mark && !memcmp(name + end - mark, RANK_MARK, mark) ?
		       end - mark :
		       len;
}

int catalog_check(const struct catalog *catalog, struct ckptfs_error *err)
{
	for (size_t i = 0; i < catalog->files.count; i++)
		TRY(file_check_path(&catalog->files.items[i]->file, err));
	return 0;
}

void dense_strides(enum ckptfs_dtype dtype, int ndim, const int64_t *size, int64_t *strides)
{
	uint64_t stride = dtypes[dtype].cell_size;

	for (int d = ndim - 1; d >= 0; d--) {
		strides[d] = (int64_t)stride;
		stride *= (uint64_t)cells_along(dtype, ndim, d, size[d]);
	}
}

int strides_reach(enum ckptfs_dtype dtype, int ndim, const int64_t *size, const int64_t *strides,
		  uint64_t *reach)
{
	int64_t end = dtypes[dtype].cell_size, step;

	for (int d = 0; d < ndim; d++) {
		int64_t count = cells_along(dtype, ndim, d, size[d]);

		if (count > 1 &&
		    (strides[d] < 0 || __builtin_mul_overflow(count - 1, strides[d], &step) ||
		     __builtin_add_overflow(end, step, &end)))
			return -ERANGE;
	}
	*reach = (uint64_t)end;
	return 0;
}
