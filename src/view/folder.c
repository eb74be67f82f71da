#include "view/folder.h"

int view_folder_add(struct view_folder *folder, const char *name, struct view_file **out,
		    struct ckptfs_error *err)
{
	*out = ARRAY_PUSH(&folder->files);
	if (*out)
		(*out)->name = strdup(name);
	return *out && (*out)->name ? 0 : error_no_memory(err);
}

/* Makes `*parent` the subfolder at `path`, which it adds there if that is new. */
static int enter(struct view_folder *folder, const struct catalog *catalog, const char *path,
		 size_t *parent, struct ckptfs_error *err)
{
	size_t len = strlen(path), above = *parent;
	struct view_file *file;

	*parent = (uintptr_t)table_get(&folder->subfolders, path, len);
	if (*parent)
		return 0;
	if (catalog_asset(catalog, path))
		return error_set(err, EBADMSG, "%s: asset '%s' is both a file and a folder",
				 catalog->path, path);
	TRY(view_folder_add(folder, path, &file, err));
	file->parent = above;
	*parent = folder->files.count;
	if (table_put(&folder->subfolders, file->name, len, as_pointer(*parent)))
		return error_no_memory(err);
	return 0;
}

int view_folder_add_asset(struct view_folder *folder, const struct catalog *catalog,
			  const struct asset *asset, struct view_file **out,
			  struct ckptfs_error *err)
{
	size_t parent = 0;

	for (const char *slash = asset->name; (slash = strchr(slash, '/')); slash++) {
		AUTO_FREE char *path = strndup(asset->name, (size_t)(slash - asset->name));

		TRY(path ? enter(folder, catalog, path, &parent, err) : error_no_memory(err));
	}
	TRY(view_folder_add(folder, asset->name, out, err));
	(*out)->parent = parent;
	return 0;
}

int view_folder_check_tensor(const struct catalog *catalog, const struct tensor *tensor,
			     struct ckptfs_error *err)
{
	if (tensor->has_holes)
		return tensor_error(err, EBADMSG, catalog->path, tensor,
				    "incomplete: some of it lies in no chunk");
	return 0;
}

void view_folder_free(struct view_folder *folder)
{
	for (size_t i = 0; i < folder->files.count; i++) {
		free(folder->files.items[i].name);
		view_free(folder->files.items[i].view);
	}
	free(folder->files.items);
	table_free(&folder->subfolders);
	*folder = (struct view_folder){ 0 };
}
