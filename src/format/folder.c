#include "format/folder.h"

static int compare_names(const void *a, const void *b)
{
	return strverscmp(*(char *const *)a, *(char *const *)b);
}

void names_sort(struct string_list *names)
{
	if (names->count)
		qsort(names->items, names->count, sizeof(*names->items), compare_names);
}

int listing_read(struct listing *folder, const char *path, struct ckptfs_error *err)
{
	struct string_list *names = &folder->names;
	size_t kept = 0;
	int rc;

	folder->path = path;
	TRY(rc = path_list(path, folder->limit, names, err));
	folder->is_partial = rc;
	for (size_t i = 0; i < names->count; i++) {
		if (format_is_temporary(names->items[i]))
			free(names->items[i]);
		else
			names->items[kept++] = names->items[i];
	}
	names->count = kept;
	names_sort(names);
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

static bool leaves_folder(const char *name)
{
	return name[0] == '/' || (name[0] && !strncmp(name + 1, ":/", 2)) || !strcmp(name, "..") ||
	       !strncmp(name, "../", 3) || strstr(name, "/../") || has_suffix(name, "/..");
}

int folder_check_name(const struct catalog *catalog, const char *name, struct ckptfs_error *err)
{
	if (!leaves_folder(name))
		return 0;
	return error_set(err, EBADMSG, "%s: the shard path '%s' leaves the folder", catalog->path,
			 name);
}

int folder_add_file(struct catalog *catalog, const char *name, enum file_role role,
		    struct catalog_file **out, struct io *io, struct ckptfs_error *err)
{
	AUTO_FREE char *path = path_join(catalog->path, name);
	int rc;

	if (!path)
		return error_no_memory(err);
	TRY(folder_check_name(catalog, name, err));
	rc = catalog_add_file(catalog, path, role, out, io, err);
	return rc == -ENOENT ? error_set(err, EBADMSG, "%s: this shard is missing", path) : rc;
}
