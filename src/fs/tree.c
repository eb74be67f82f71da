#include "fs/tree.h"

#include <dirent.h>

/* A folder with more files than this is shown without a look into each. */
#define MAX_PROBES 4096

DEFINE_CLEANUP(DIR, closedir)

static const struct dirent *next_entry(DIR *folder)
{
	const struct dirent *entry;

	do
		entry = readdir(folder);
	while (entry && (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")));
	return entry;
}

int tree_survey(const struct path_rules *rules, const char *path, struct survey *survey,
		struct ckptfs_error *err)
{
	CLEANUP(closedirp) DIR *folder = opendir(path);
	struct resolved found;
	char link[PATH_MAX];

	for (const struct dirent *entry; folder && (entry = next_entry(folder));) {
		if (entry->d_type != DT_LNK && entry->d_type != DT_UNKNOWN)
			continue;
		TRY(path_under(link, path, entry->d_name, err));
		if (path_resolve(rules, link, NULL, &found, err) == -EDEADLK)
			return -EDEADLK;
	}
	return format_survey(path, survey, err);
}

/* What cannot be surveyed counts too, so that its ERROR file can say why. */
static bool is_checkpoint(const struct path_rules *rules, const char *path)
{
	CLEANUP(survey_free) struct survey survey = { 0 };
	int rc = tree_survey(rules, path, &survey, NULL);

	return rc < 0 ? rc != -ENOENT && rc != -EACCES && rc != -EINPROGRESS :
			survey.format != NULL;
}

/* Looks one level down only, so that a listing costs the same however deep the tree is. */
static bool may_hold_checkpoints(const struct path_rules *rules, const char *path)
{
	CLEANUP(closedirp) DIR *folder = opendir(path);
	struct resolved found;
	char child[PATH_MAX];
	unsigned probes = 0;

	for (const struct dirent *entry; folder && (entry = next_entry(folder));) {
		if (entry->d_name[0] == '.' || path_under(child, path, entry->d_name, NULL) < 0 ||
		    path_resolve(rules, child, path, &found, NULL) < 0)
			continue;
		if (S_ISDIR(found.status.st_mode) || ++probes > MAX_PROBES ||
		    (S_ISREG(found.status.st_mode) && is_checkpoint(rules, child)))
			return true;
	}
	return false;
}

bool tree_shows(const struct path_rules *rules, const char *path, const struct resolved *found)
{
	if (format_is_temporary(basename(path)))
		return false;
	if (S_ISDIR(found->status.st_mode))
		return is_checkpoint(rules, found->path) ||
		       may_hold_checkpoints(rules, found->path);
	return S_ISREG(found->status.st_mode) && is_checkpoint(rules, path);
}
