#include "format/model/readers.h"

struct audience audience_in_model(const struct file *file, const char *name)
{
	size_t len = strlen(file->path), name_len = strlen(name);
	bool lies_there = len > name_len && file->path[len - name_len - 1] == '/' &&
			  !strcmp(file->path + len - name_len, name);

	return audience_of_path(file->path, lies_there ? name : file_name(file));
}

struct audience weights_audience(const struct catalog *catalog)
{
	struct audience all = AUDIENCE_ALL;

	for (size_t i = 0; i < catalog->files.count; i++)
		if (catalog->files.items[i]->role != FILE_ASSET)
			all = audience_meet(audience_in_model(&catalog->files.items[i]->file, ""),
					    all);
	return all;
}

struct audience assets_audience(const struct catalog *catalog)
{
	struct audience all = weights_audience(catalog);
	const struct file *last = NULL;

	for (size_t i = 0; i < catalog->assets.count; i++) {
		const struct asset *asset = catalog->assets.items[i];

		if (asset->file && asset->file != last)
			all = audience_meet(audience_in_model(asset->file, asset->name), all);
		last = asset->file;
	}
	return all;
}
