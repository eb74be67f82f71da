#include "store/net/shelf.h"

#include <dirent.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/statvfs.h>

#include "store/store.h"

/* Holds the sum of the sizes. It is raised first, so a kill leaves it too high, never too low. */
#define LEDGER ".size"
#define FILE_FLAGS (O_RDWR | O_CLOEXEC | O_NOFOLLOW)
#define LOCK_TRIES 5000 /* of a millisecond: its holder may have been stopped */

DEFINE_CLEANUP(DIR, closedir)

static int make_folders(const char *path, mode_t mode)
{
	AUTO_FREE char *parent = strdup(path);

	if (!mkdir(path, mode) || errno == EEXIST)
		return 0;
	if (errno != ENOENT || !parent || make_folders(dirname(parent), 0777))
		return -1;
	return mkdir(path, mode) && errno != EEXIST ? -1 : 0;
}

int shelf_open(const char *cache_dir, struct ckptfs_error *err)
{
	const int flags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
	char path[PATH_MAX + 32];
	struct stat status;
	int fd;

	snprintf(path, sizeof(path), "%s/ckptfs-%u", cache_dir, geteuid());
	fd = open(path, flags);
	if (fd < 0 && errno == ENOENT && !make_folders(path, 0700))
		fd = open(path, flags);
	if (fd < 0)
		return error_set(err, errno, "cache_dir: %s: %m", path);
	if (!fstat(fd, &status) && status.st_uid == geteuid() && !(status.st_mode & 077))
		return fd;
	close(fd);
	return error_set(err, EACCES, "cache_dir: %s: it must be this user's, with mode 0700",
			 path);
}

int shelf_check(const char *cache_dir, struct ckptfs_error *err)
{
	AUTO_CLOSE int fd = *cache_dir ? shelf_open(cache_dir, err) : -1;

	return *cache_dir ? MIN(fd, 0) : 0;
}

struct kept {
	char name[64];
	struct file_id id;
};

static int compare_ages(const void *a, const void *b)
{
	return COMPARE(((const struct kept *)a)->id.mtime_ns,
		       ((const struct kept *)b)->id.mtime_ns);
}

/* Counts afresh, and deletes the oldest files until at most `most` bytes are left. */
static int make_room(int shelf_fd, uint64_t most, uint64_t *used)
{
	int fd = openat(shelf_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	CLEANUP(closedirp) DIR *folder = fd < 0 ? NULL : fdopendir(fd);
	ARRAY(struct kept) all = { 0 };
	int rc = folder ? 0 : -1;

	if (!folder)
		closep(&fd);
	*used = 0;
	for (const struct dirent *entry; rc == 0 && (entry = readdir(folder));) {
		struct stat status;
		struct kept *kept;

		if (*entry->d_name == '.' || strlen(entry->d_name) >= sizeof(kept->name) ||
		    fstatat(shelf_fd, entry->d_name, &status, AT_SYMLINK_NOFOLLOW))
			continue;
		kept = ARRAY_PUSH(&all);
		if (!kept) {
			rc = -1;
			break;
		}
		memcpy(kept->name, entry->d_name, strlen(entry->d_name));
		kept->id = file_id_of(&status);
		*used += kept->id.size;
	}
	if (all.count)
		qsort(all.items, all.count, sizeof(*all.items), compare_ages);
	for (size_t i = 0; (i < all.count) && *used > most; i++)
		if (!unlinkat(shelf_fd, all.items[i].name, 0))
			*used -= all.items[i].id.size;
	free(all.items);
	return *used > most ? -1 : rc;
}

/* Without a `limit`, the files take no more than stays free. */
static int count_in(int shelf_fd, int ledger, uint64_t limit, uint64_t size)
{
	struct statvfs disk;
	uint64_t used = 0;
	bool is_known = pread(ledger, &used, sizeof(used), 0) == sizeof(used) && used < INT64_MAX;

	if (!limit && !fstatvfs(shelf_fd, &disk))
		limit = ((is_known ? used : 0) + (uint64_t)disk.f_bavail * disk.f_frsize) / 2;
	if (size > limit)
		return -1;
	/* Looking at every file is slow, so a sixteenth goes at once. */
	if ((!is_known || used > limit - size) &&
	    make_room(shelf_fd, limit - MAX(size, limit / 16), &used))
		return -1;
	used += size;
	return pwrite(ledger, &used, sizeof(used), 0) == sizeof(used) ? 0 : -1;
}

static int create(int shelf_fd, uint64_t limit, const char *name, uint64_t size)
{
	AUTO_CLOSE int ledger = openat(shelf_fd, LEDGER, FILE_FLAGS | O_CREAT, 0600);
	int fd;

	for (int i = 0; flock(ledger, LOCK_EX | LOCK_NB); i++) {
		if (errno != EWOULDBLOCK || i == LOCK_TRIES)
			return -1;
		usleep(1000);
	}
	fd = openat(shelf_fd, name, FILE_FLAGS);
	if (fd < 0 && errno == ENOENT && !count_in(shelf_fd, ledger, limit, size))
		fd = openat(shelf_fd, name, FILE_FLAGS | O_CREAT, 0600);
	if (fd >= 0 && ftruncate(fd, (off_t)size)) {
		closep(&fd);
		fd = -1;
	}
	/* Closing would not unlock it if another thread has forked meanwhile. */
	flock(ledger, LOCK_UN);
	return fd;
}

int shelf_take(int shelf_fd, uint64_t limit, const char *name, uint64_t size)
{
	int fd = openat(shelf_fd, name, FILE_FLAGS);
	struct stat status;

	if (fd >= 0 && !fstat(fd, &status) && (uint64_t)status.st_size == size) {
		futimens(fd, NULL);
		return fd;
	}
	closep(&fd);
	return create(shelf_fd, limit, name, size);
}
