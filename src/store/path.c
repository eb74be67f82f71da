#include "store/path.h"

#include <stdatomic.h>
#include <xxhash.h>

#include "store/net/remote.h"

#define LONGEST_LOOK (60 * NS_PER_S)

static const struct backend *const backends[] = { &service_s3.backend, &service_https.backend,
						  &service_http.backend, &service_hub.backend };

/* One slash will do, since Python's pathlib leaves no more. */
const struct backend *backend_of(const char *path)
{
	for (size_t i = 0; i < COUNT_OF(backends) && *path != '/'; i++) {
		size_t len = strlen(backends[i]->scheme);

		if (!strncasecmp(path, backends[i]->scheme, len) && !strncmp(path + len, ":/", 2))
			return backends[i];
	}
	return &backend_local;
}

bool path_is_url(const char *path)
{
	return backend_of(path)->scheme;
}

char *path_join(const char *folder, const char *name)
{
	CLEANUP(buf_free) struct buf path = { 0 };

	buf_printf(&path, "%s%s", folder, *folder && folder[strlen(folder) - 1] == '/' ? "" : "/");
	if (backend_of(folder)->is_encoded)
		url_encode(&path, name, "/");
	else
		buf_puts(&path, name);
	return path.failed ? NULL : TAKE(path.data);
}

int path_join_to(struct string_list *paths, const char *folder, const char *name,
		 struct ckptfs_error *err)
{
	AUTO_FREE char *path = path_join(folder, name);

	return !path || string_list_add(paths, path) ? error_no_memory(err) : 0;
}

bool path_to_parent(char *path)
{
	const struct backend *backend = backend_of(path);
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

int path_clean(const char *path, char **out, struct ckptfs_error *err)
{
	const struct backend *backend = backend_of(path);
	CLEANUP(buf_free) struct buf clean = { 0 };

	if (backend->scheme) {
		path += strlen(backend->scheme) + 1;
		buf_printf(&clean, "%s://%s", backend->scheme, path + strspn(path, "/"));
		buf_add(&clean, (char[CLEAN_ROOM]){ 0 }, CLEAN_ROOM);
		TRY(buf_check(&clean, err));
		TRY(backend->clean(clean.data, err));
		for (size_t len = strlen(clean.data); clean.data[len - 1] == '/';)
			clean.data[--len] = '\0';
	} else {
		buf_puts(&clean, path);
		TRY(buf_check(&clean, err));
	}
	*out = TAKE(clean.data);
	return 0;
}

int path_absolute(const char *path, char **out, struct ckptfs_error *err)
{
	const struct backend *backend = backend_of(path);
	AUTO_FREE char *clean = NULL;

	TRY(path_clean(path, &clean, err));
	if (backend->pin)
		return backend->pin(clean, out, err);
	*out = TAKE(clean);
	return 0;
}

int path_stat(const char *path, struct stat *status, struct ckptfs_error *err)
{
	AUTO_FREE char *absolute = NULL;

	if (path_is_url(path))
		TRY(path_absolute(path, &absolute, err));
	return backend_of(absolute ?: path)->stat(absolute ?: path, status, err);
}

bool path_exists(const char *path)
{
	return path_stat(path, &(struct stat){ 0 }, NULL) == 0;
}

bool path_is_folder(const char *path)
{
	struct stat status;

	return path_stat(path, &status, NULL) == 0 && S_ISDIR(status.st_mode);
}

bool path_is_link(const char *path)
{
	struct stat status;

	return !path_is_url(path) && !lstat(path, &status) && S_ISLNK(status.st_mode);
}

int path_list(const char *path, size_t limit, struct string_list *names, struct ckptfs_error *err)
{
	AUTO_FREE char *absolute = NULL;

	if (path_is_url(path))
		TRY(path_absolute(path, &absolute, err));
	return backend_of(absolute ?: path)->list(absolute ?: path, limit ?: SIZE_MAX, names, err);
}

int path_check_writable(const char *path, struct ckptfs_error *err)
{
	AUTO_FREE char *clean = NULL;

	if (backend_of(path)->remove)
		return 0;
	TRY(path_clean(path, &clean, err));
	return error_set(err, EROFS,
			 "%s: %s:// can only be read; write to s3:// or to a local path", clean,
			 backend_of(path)->scheme);
}

int path_remove(const char *folder, const struct string_list *names, struct ckptfs_error *err)
{
	CLEANUP(string_list_free) struct string_list paths = { 0 };
	AUTO_FREE char *clean = NULL;

	TRY(path_check_writable(folder, err));
	TRY(path_clean(folder, &clean, err));
	for (size_t i = 0; i < names->count; i++)
		TRY(path_join_to(&paths, clean, names->items[i], err));
	return backend_of(clean)->remove(&paths, err);
}

/*
 * A hub's file may be a local copy on one machine and not on the next, and each process numbers the
 * queries of web URLs for itself.
 */
uint64_t file_stamp(const struct file *file)
{
	uint64_t facts[] = { file->id.size, (uint64_t)file->id.mtime_ns };
	const struct backend *backend = backend_of(file->path);
	const char *name = file->path + (backend->is_encoded ? backend->top_len(file->path) : 0);

	if (path_is_url(file->path))
		facts[1] = service_of(file->path)->is_immutable ? 0 : file->id.inode;
	return XXH3_64bits_withSeed(name, strlen(name), XXH3_64bits(facts, sizeof(facts)));
}

void path_expect(const char *folder, const struct string_list *names, next_range_fn *next)
{
	const struct backend *backend = backend_of(folder);

	if (backend->expect_files)
		backend->expect_files(folder, names, next);
}

static _Thread_local uint64_t look_began;
static _Atomic uint64_t written_at;

uint64_t look_begin(void)
{
	uint64_t outer = look_began;

	look_began = outer ?: now_ns();
	return outer;
}

void look_end(const uint64_t *outer)
{
	look_began = *outer;
}

uint64_t look_horizon(void)
{
	uint64_t now = now_ns(), written = written_at;

	return MAX(MAX(look_began, now - MIN(now, look_began ? LONGEST_LOOK : NS_PER_S)), written);
}

void look_afresh(void)
{
	written_at = now_ns();
}
