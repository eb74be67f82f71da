#include "store/backend.h"

char *backend_join(const struct backend *backend, const char *folder, const char *name)
{
	CLEANUP(buf_free) struct buf path = { 0 };

	buf_printf(&path, "%s%s", folder, *folder && folder[strlen(folder) - 1] == '/' ? "" : "/");
	if (backend->encode)
		backend->encode(&path, name);
	else
		buf_puts(&path, name);
	return path.failed ? NULL : TAKE(path.data);
}

int backend_join_to(const struct backend *backend, struct string_list *paths, const char *folder,
		    const char *name, struct ckptfs_error *err)
{
	AUTO_FREE char *path = backend_join(backend, folder, name);

	return !path || string_list_add(paths, path) ? error_no_memory(err) : 0;
}

bool backend_to_parent(const struct backend *backend, char *path)
{
	size_t top = backend->top_len(path), len = strlen(path);

	while (len > top && path[len - 1] == '/')
		len--;
	if (len <= top)
		return false;
	while (len > top && path[len - 1] != '/')
		len--;
	while (len > top && path[len - 1] == '/')
		len--;
	path[len] = '\0';
	return true;
}
