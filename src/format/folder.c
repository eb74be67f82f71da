#include "format/folder.h"

#include <dirent.h>
#include <stdio.h>

DEFINE_CLEANUP(DIR, closedir)

static int compare_names(const void *a, const void *b)
{
	return strverscmp(*(char *const *)a, *(char *const *)b);
}

void names_sort(struct string_list *names)
{
	if (names->count)
		qsort(names->items, names->count, sizeof(*names->items), compare_names);
}

static bool is_listed(const char *name)
{
	return strcmp(name, ".") != 0 && strcmp(name, "..") != 0 && !format_is_temporary(name);
}

int listing_read(struct listing *folder, const char *path, struct ckptfs_error *err)
{
	CLEANUP(closedirp) DIR *dir = opendir(path);
	const struct dirent *entry;

	folder->path = path;
	if (!dir)
		return error_set(err, errno, "%s: %m", path);
	while (errno = 0, (entry = readdir(dir))) {
		folder->is_partial = folder->limit && folder->names.count == folder->limit;
		if (folder->is_partial)
			break;
		if (is_listed(entry->d_name))
			TRY(names_add(&folder->names, entry->d_name, err));
	}
	if (errno)
		return error_set(err, errno, "%s: %m", path);
	names_sort(&folder->names);
	return 0;
}

void listing_free(struct listing *folder)
{
	string_list_free(&folder->names);
}

bool listing_has(const struct listing *folder, const char *name)
{
	return folder->names.count && bsearch(&name, folder->names.items, folder->names.count,
					      sizeof(*folder->names.items), compare_names);
}

const char *names_find(const struct string_list *names, const char *name)
{
	const char *similar = NULL;

	for (size_t i = 0; i < names->count; i++) {
		if (strcasecmp(names->items[i], name) != 0)
			continue;
		similar = names->items[i];
		if (!strcmp(similar, name))
			break;
	}
	return similar;
}

int names_add(struct string_list *names, const char *name, struct ckptfs_error *err)
{
	return string_list_add(names, name) ? error_no_memory(err) : 0;
}

bool has_suffix(const char *name, const char *suffix)
{
	size_t len = strlen(name), suffix_len = strlen(suffix);

	return len >= suffix_len && !strcasecmp(name + len - suffix_len, suffix);
}

char *path_join(const char *folder, const char *name)
{
	char *path;

	if (asprintf(&path, "%s%s%s", folder, has_suffix(folder, "/") ? "" : "/", name) < 0)
		return NULL;
	return path;
}

static bool leaves_folder(const char *name)
{
	return name[0] == '/' || (name[0] && !strncmp(name + 1, ":/", 2)) || !strcmp(name, "..") ||
	       !strncmp(name, "../", 3) || strstr(name, "/../") || has_suffix(name, "/..");
}

int folder_add_file(struct catalog *catalog, const char *name, enum file_role role,
		    struct catalog_file **out, int *fd, struct ckptfs_error *err)
{
	AUTO_FREE char *path = path_join(catalog->path, name);
	int rc;

	if (!path)
		return error_no_memory(err);
	if (leaves_folder(name))
		return error_set(err, EBADMSG, "%s: the shard path '%s' leaves the folder",
				 catalog->path, name);
	rc = catalog_add_file(catalog, path, role, out, fd, err);
	return rc == -ENOENT ? error_set(err, EBADMSG, "%s: this shard is missing", path) : rc;
}

int folder_peek(const char *path, struct file *file, struct ckptfs_error *err)
{
	int fd = file_open_path(path);
	struct stat status;

	if (fd < 0 || fstat(fd, &status)) {
		closep(&fd);
		return error_set(err, errno, "%s: %m", path);
	}
	if (!S_ISREG(status.st_mode)) {
		close(fd);
		return error_set(err, EBADMSG, "%s: not a regular file", path);
	}
	*file = (struct file){ .path = path, .id = file_id_of(&status), .backend = &backend_local };
	return fd;
}
