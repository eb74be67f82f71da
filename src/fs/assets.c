#include "fs/assets.h"

#include <stdio.h>
#include <xxhash.h>

#include "format/reader.h"
#include "fs/resolve.h"

static uint64_t folder_stamp(const char *folder, const char *name)
{
	char path[PATH_MAX];
	struct stat status;
	struct file_id id;

	if (path_under(path, folder, name, NULL) < 0 || lstat(path, &status))
		return 0;
	id = file_id_of(&status);
	return XXH3_64bits(&id, sizeof(id));
}

uint64_t asset_folders_stamp(const char *checkpoint, bool is_folder,
			     const struct ckptfs_options *options)
{
	char parent[PATH_MAX];

	if (options->assets)
		return folder_stamp(options->assets, ".");
	snprintf(parent, sizeof(parent), "%.*s", (int)(strrchr(checkpoint, '/') - checkpoint),
		 checkpoint);
	return folder_stamp(parent, ".") +
	       folder_stamp(is_folder ? checkpoint : parent, "huggingface");
}

bool assets_are_current(const struct catalog *catalog, bool is_folder,
			const struct ckptfs_options *options)
{
	CLEANUP(catalog_freep) struct catalog *now = NULL;
	const struct format *format = format_of(catalog);

	if (!options->assets && (format == &format_pack || format == &format_mount))
		return true;
	if (catalog_new(catalog->path, NULL, &now, NULL) < 0 ||
	    (options->assets ? format_add_assets(now, options->assets, NULL) :
			       format_add_nearby_assets(now, is_folder, NULL)) < 0)
		return false;
	/* One that has gone or changed is found by catalog_check(). */
	for (size_t i = 0; i < now->files.count; i++) {
		const char *path = now->files.items[i]->file.path;

		if (!table_get(&catalog->file_paths, path, strlen(path)))
			return false;
	}
	return true;
}
