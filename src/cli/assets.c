#include "cli/assets.h"

#include <stdio.h>

#include "base/buf.h"
#include "format/folder.h"
#include "format/model/names.h"

#define MAX_NAMED 20 /* of the files that one folder keeps */

static void say(struct buf *line)
{
	CLEANUP(buf_free) struct buf safe = { 0 };

	if (line->len)
		buf_add_printable(&safe, line->data, line->len);
	if (safe.len)
		fprintf(stderr, "ckptfs: %s\n", safe.data);
	line->len = 0;
}

/* The length of the part of a file's path that names the model folder, or the pack, of an asset. */
static int origin_length(const struct catalog *catalog, const struct asset *asset)
{
	const char *path = asset->file->path;
	const struct catalog_file *file = table_get(&catalog->file_paths, path, strlen(path));

	return (int)(strlen(path) - (file && file->role == FILE_ASSET ? strlen(asset->name) : 0));
}

static void report_taken(const struct catalog *catalog, struct buf *line)
{
	const char *origin = "";
	int origin_len = 0;

	for (size_t i = 0; i < catalog->assets.count; i++) {
		const struct asset *asset = catalog->assets.items[i];
		int len;

		if (!asset->file || !strcmp(asset->name, METADATA_ASSET))
			continue;
		len = origin_length(catalog, asset);
		if (len == origin_len && !strncmp(origin, asset->file->path, (size_t)len)) {
			buf_printf(line, ", %s", asset->name);
			continue;
		}
		say(line);
		origin = asset->file->path;
		origin_len = len;
		buf_printf(line, "took from %.*s: %s", len, origin, asset->name);
	}
	say(line);
}

static bool was_visited(const struct catalog *catalog, const char *folder, const char *name)
{
	AUTO_FREE char *path = path_join(folder, name);
	size_t len = path ? strlen(path) : 0;

	if (!path || table_get(&catalog->file_paths, path, len) ||
	    names_find(&catalog->asset_folders, path))
		return true;
	for (size_t i = 0; i < catalog->files.count; i++) {
		const struct catalog_file *entry = catalog->files.items[i];

		if (entry->role != FILE_ASSET && path_below(entry->file.path, path))
			return true;
	}
	return false;
}

static void report_left(const struct catalog *catalog, const char *path, struct buf *line)
{
	CLEANUP(listing_free) struct listing folder = { 0 };
	size_t count = 0;

	/* What lies around a checkpoint was never a part of it. */
	if (path_below(catalog->path, path) || listing_read(&folder, path, NULL) < 0)
		return;
	for (size_t i = 0; i < folder.names.count; i++) {
		const char *name = folder.names.items[i];

		if (name[0] == '.' || was_visited(catalog, path, name) || ++count > MAX_NAMED)
			continue;
		if (count == 1)
			buf_printf(line, "left in %s/: %s", path, name);
		else
			buf_printf(line, ", %s", name);
	}
	if (count > MAX_NAMED)
		buf_printf(line, " and %zu more", count - MAX_NAMED);
	say(line);
}

void cli_report_assets(const struct catalog *catalog)
{
	CLEANUP(buf_free) struct buf line = { 0 };

	report_taken(catalog, &line);
	for (size_t i = 0; i < catalog->asset_folders.count; i++)
		report_left(catalog, catalog->asset_folders.items[i], &line);
	for (size_t i = 0; i < catalog->asset_notes.count; i++) {
		buf_puts(&line, catalog->asset_notes.items[i]);
		say(&line);
	}
	if (!catalog_asset(catalog, CONFIG_NAME) && !catalog_asset(catalog, ADAPTER_CONFIG_NAME))
		buf_puts(&line, "took no " CONFIG_NAME ", which from_pretrained needs; "
				"--assets DIR takes a model's files from another folder");
	say(&line);
}
