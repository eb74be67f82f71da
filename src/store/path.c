#include "store/path.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <xxhash.h>

#include "store/folder.h"
#include "store/io.h"
#include "store/net/hub.h"
#include "store/net/s3.h"
#include "store/net/web.h"

static const struct backend *const backends[] = { &service_s3.backend, &service_https.backend,
						  &service_http.backend, &service_hub.backend };

static int refuse_mistyped(const char *path, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf known = { 0 };

	for (size_t i = 0; i < COUNT_OF(backends); i++)
		buf_printf(&known, "%s%s://", i ? ", " : "", backends[i]->scheme);
	TRY(buf_check(&known, err));
	/* What follows may hold a password. */
	return error_set(err, EINVAL, "%.*s/...: no such folder, and a URL begins with one of %s",
			 (int)strcspn(path, "/"), path, known.data);
}

static int find_mistyped(struct file *file, struct io *io, struct ckptfs_error *err)
{
	(void)io;
	return refuse_mistyped(file->path, err);
}

static const struct backend backend_mistyped = { .scheme = "",
						 .top_len = strlen,
						 .find = find_mistyped };

/* A URL of another scheme, or with a password after a broken one, that is no local path either. */
static bool is_mistyped(const char *path)
{
	size_t len = strcspn(path, "/");
	const char *host = path + len + strspn(path + len, "/");
	const char *at_sign = memrchr(host, '@', strcspn(host, "/"));
	char first[NAME_MAX + 1];

	if (!len || !*host ||
	    (path[len - 1] != ':' && !(at_sign && memchr(host, ':', (size_t)(at_sign - host)))))
		return false;
	snprintf(first, sizeof(first), "%.*s", (int)len, path);
	return access(first, F_OK);
}

/* One slash will do, since Python's pathlib leaves no more. */
const struct backend *backend_of(const char *path)
{
	for (size_t i = 0; i < COUNT_OF(backends) && *path != '/'; i++) {
		size_t len = strlen(backends[i]->scheme);

		if (!strncasecmp(path, backends[i]->scheme, len) && !strncmp(path + len, ":/", 2))
			return backends[i];
	}
	return is_mistyped(path) ? &backend_mistyped : &backend_local;
}

bool path_is_url(const char *path)
{
	return backend_of(path)->scheme;
}

char *path_join(const char *folder, const char *name)
{
	return backend_join(backend_of(folder), folder, name);
}

int path_join_to(struct string_list *paths, const char *folder, const char *name,
		 struct ckptfs_error *err)
{
	return backend_join_to(backend_of(folder), paths, folder, name, err);
}

bool path_to_parent(char *path)
{
	return backend_to_parent(backend_of(path), path);
}

const char *path_below(const char *path, const char *folder)
{
	size_t len = strlen(folder) - (*folder && folder[strlen(folder) - 1] == '/');

	return !strncmp(path, folder, len) && path[len] == '/' && path[len + 1] ? path + len + 1 :
										  NULL;
}

int path_clean(const char *path, char **out, struct ckptfs_error *err)
{
	const struct backend *backend = backend_of(path);
	CLEANUP(buf_free) struct buf clean = { 0 };

	if (backend == &backend_mistyped)
		return refuse_mistyped(path, err);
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
	const struct backend *backend;

	if (path_is_url(path))
		TRY(path_absolute(path, &absolute, err));
	backend = backend_of(absolute ?: path);
	return backend->stat(backend, absolute ?: path, status, err);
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
	const struct backend *backend;

	if (path_is_url(path))
		TRY(path_absolute(path, &absolute, err));
	backend = backend_of(absolute ?: path);
	return backend->list(backend, absolute ?: path, limit ?: SIZE_MAX, names, err);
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

void path_expect(const char *folder, const struct string_list *names, next_range_fn *next)
{
	const struct backend *backend = backend_of(folder);

	if (backend->expect_files)
		backend->expect_files(backend, folder, names, next);
}

int file_find(struct file *file, const char *path, struct io *io, struct ckptfs_error *err)
{
	io_close(io);
	*file = (struct file){ .path = path, .backend = backend_of(path) };
	return file->backend->find(file, io, err);
}

int file_check_path(const struct file *file, struct ckptfs_error *err)
{
	struct file known;

	if (file->backend)
		return file->backend->recheck(file, err);
	known = *file;
	known.backend = backend_of(file->path);
	return known.backend->recheck(&known, err);
}

/*
 * A hub's file may be a local copy on one machine and not on the next, and each process numbers the
 * queries of web URLs for itself.
 */
uint64_t file_stamp(const struct file *file)
{
	uint64_t facts[] = { file->id.size, (uint64_t)file->id.mtime_ns };
	const struct backend *backend = backend_of(file->path);
	const char *name = file->path + (backend->encode ? backend->top_len(file->path) : 0);

	if (backend->scheme)
		facts[1] = backend->is_immutable ? 0 : file->id.inode;
	return XXH3_64bits_withSeed(name, strlen(name), XXH3_64bits(facts, sizeof(facts)));
}

int mount_identify_folder(const char *path, struct ckptfs_ioc_version *version)
{
	AUTO_CLOSE int fd = -1;

	if (path_is_url(path))
		return 0;
	fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	return fd < 0 ? -errno : mount_identify(fd, version);
}
