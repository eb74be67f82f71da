#include "store/folder.h"

#include <dirent.h>

#include "store/local.h"

DEFINE_CLEANUP(DIR, closedir)

static int stat_path(const struct backend *backend, const char *path, struct stat *status,
		     struct ckptfs_error *err)
{
	(void)backend;
	return stat(path, status) ? error_set(err, errno, "%s: %m", path) : 0;
}

static int pin(const char *path, char **out, struct ckptfs_error *err)
{
	const char *name = basename(path);
	AUTO_FREE char *given = NULL, *folder = NULL;
	struct stat status;

	if (path[0] == '/' && name[strspn(name, ".")]) {
		*out = strdup(path);
	} else if (!stat(path, &status) && S_ISDIR(status.st_mode)) {
		*out = realpath(path, NULL);
	} else {
		given = name == path ? strdup(".") : strndup(path, (size_t)(name - path));
		folder = given && *path ? realpath(given, NULL) : NULL;
		*out = folder ? backend_join(&backend_local, folder, name) : NULL;
	}
	return *out ? 0 :
		      error_set(err, *path ? errno : ENOENT, "%s: %s", path,
				strerror(*path ? errno : ENOENT));
}

static size_t top_len(const char *path)
{
	return *path == '/';
}

static int list(const struct backend *backend, const char *path, size_t limit,
		struct string_list *names, struct ckptfs_error *err)
{
	CLEANUP(closedirp) DIR *dir = opendir(path);
	const struct dirent *entry;

	(void)backend;
	if (!dir)
		return error_set(err, errno, "%s: %m", path);
	while (errno = 0, (entry = readdir(dir))) {
		if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, ".."))
			continue;
		if (!limit--)
			return 1;
		if (string_list_add(names, entry->d_name))
			return error_no_memory(err);
	}
	return errno ? error_set(err, errno, "%s: %m", path) : 0;
}

static int remove_files(const struct string_list *paths, struct ckptfs_error *err)
{
	int rc = 0;

	for (size_t i = 0; i < paths->count; i++)
		if (unlink(paths->items[i]) && errno != ENOENT && rc == 0)
			rc = error_set(err, errno, "%s: %m", paths->items[i]);
	return rc;
}

const struct backend backend_local = { DESCRIPTOR_CALLS,  .pin = pin,	.top_len = top_len,
				       .stat = stat_path, .list = list, .remove = remove_files };
