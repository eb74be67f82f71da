#include "fs/tree.h"

#include <dirent.h>
#include <stdio.h>
#include <xxhash.h>

#include "format/folder.h"
#include "format/safetensors/folder.h"

/* A folder with more files than this is shown without a look into each. */
#define MAX_PROBES 4096

int tree_survey(const struct path_rules *rules, const char *path, struct survey *survey,
		struct ckptfs_error *err)
{
	DIR *folder = path_is_url(path) ? NULL : opendir(path);
	struct resolved found;
	char link[PATH_MAX];
	int rc = 0;

	/* A survey opens only names with a suffix. */
	for (const struct dirent *entry; folder && rc != -EDEADLK && (entry = readdir(folder));)
		if ((entry->d_type == DT_LNK || entry->d_type == DT_UNKNOWN) &&
		    strchr(entry->d_name, '.') && path_under(link, path, entry->d_name, err) == 0)
			rc = path_resolve(rules, link, NULL, &found, err);
	if (folder)
		closedir(folder);
	return rc == -EDEADLK ? rc : format_survey(path, survey, err);
}

/* Whether a folder has shards, and not yet the metadata or index that ends a save. */
static bool is_unfinished(const char *path, const struct survey *survey)
{
	size_t data_files = 0;

	for (size_t i = 0; i < survey->members.count; i++)
		data_files += has_suffix(survey->members.items[i], ".distcp");
	if (data_files)
		return data_files == survey->members.count;
	return survey->members.count && survey->format == &format_safetensors &&
	       safetensors_check_numbers(path, &survey->members, NULL) < 0;
}

/* Looks one level down only, so that a listing costs the same however deep the tree is. */
// NOLINTNEXTLINE(misc-no-recursion)
static bool may_hold_checkpoints(const struct path_rules *rules, const char *path,
				 const struct string_list *members)
{
	CLEANUP(listing_free) struct listing folder = { 0 };
	struct resolved found;
	char child[PATH_MAX];

	if (listing_read(&folder, path, NULL) < 0)
		return false;
	if (folder.names.count - MIN(members->count, folder.names.count) > MAX_PROBES)
		return true;
	for (size_t i = 0; i < folder.names.count; i++) {
		const char *name = folder.names.items[i];

		if (name[0] == '.' || names_find(members, name) ||
		    path_under(child, path, name, NULL) < 0 ||
		    path_resolve(rules, child, path, &found, NULL) < 0)
			continue;
		if (S_ISDIR(found.status.st_mode) || tree_shows(rules, child, &found))
			return true;
	}
	return false;
}

// NOLINTNEXTLINE(misc-no-recursion): a folder asks only about its files
bool tree_shows(const struct path_rules *rules, const char *path, const struct resolved *found)
{
	CLEANUP(survey_free) struct survey survey = { 0 };
	bool is_folder = S_ISDIR(found->status.st_mode);
	int rc;

	if (format_is_temporary(basename(path)))
		return false;
	if (is_folder)
		path = found->path;
	rc = tree_survey(rules, path, &survey, NULL);
	/* What cannot be surveyed is shown, so that its ERROR file can say why. */
	if (rc == -EACCES)
		return is_folder && !path_is_url(path) && !eaccess(path, R_OK | X_OK);
	if (rc < 0)
		return rc != -ENOENT && rc != -ESTALE;
	if (survey.format && !is_unfinished(path, &survey))
		return true;
	return is_folder && may_hold_checkpoints(rules, path, &survey.members);
}

uint64_t tree_asset_folders(const struct catalog *catalog)
{
	uint64_t stamp = 0;

	for (size_t i = 0; i < catalog->asset_folders.count; i++) {
		const char *path = catalog->asset_folders.items[i];
		struct stat status;
		struct file_id id;

		if (path_is_url(path) ? path_stat(path, &status, NULL) : lstat(path, &status))
			continue;
		id = file_id_of(&status);
		stamp += XXH3_64bits(&id, sizeof(id));
	}
	return stamp;
}
