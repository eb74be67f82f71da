/*
 * A hidden name is PREFIX LOCKS-TIME-RANDOM. LOCKS says among whom the writer's lock counts, and
 * TIME when it began, since a bucket's folders have no times of their own.
 */
#include "write/temporary.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/sendfile.h>
#include <xxhash.h>

#include "format/format.h"

#define ABANDONED_AFTER_S 3600

DEFINE_CLEANUP(DIR, closedir)

/* Names the running kernel and the mounted filesystem, in all containers alike; 0 without /proc. */
static uint32_t lock_domain(int folder_fd)
{
	AUTO_CLOSE int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
	struct stat status;
	char boot[36];

	if (read(fd, boot, sizeof(boot)) != sizeof(boot) || fstat(folder_fd, &status))
		return 0;
	return (uint32_t)XXH3_64bits_withSeed(boot, sizeof(boot), status.st_dev) | 1;
}

int temp_name_new(int folder_fd, struct temp_name *name)
{
	uint64_t random;

	if (getrandom(&random, sizeof(random), 0) < 0)
		return -1;
	snprintf(name->text, sizeof(name->text),
		 TEMP_PREFIX "%08" PRIx32 "-%" PRIx64 "-%016" PRIx64, lock_domain(folder_fd),
		 (uint64_t)time(NULL), random);
	return 0;
}

/* NULL for anything but a folder. */
static DIR *open_folder(int parent_fd, const char *name)
{
	int fd = openat(parent_fd, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	DIR *folder = fd < 0 ? NULL : fdopendir(fd);

	if (!folder)
		closep(&fd);
	return folder;
}

static const char *next_name(DIR *folder)
{
	for (const struct dirent *entry; folder && (entry = readdir(folder));)
		if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
			return entry->d_name;
	return NULL;
}

void temp_remove(int folder_fd, const char *name)
{
	CLEANUP(closedirp) DIR *folder = open_folder(folder_fd, name);

	for (const char *inner; (inner = next_name(folder));)
		temp_remove(dirfd(folder), inner);
	unlinkat(folder_fd, name, folder ? AT_REMOVEDIR : 0);
}

/* ---- Moving ---- */

static bool cannot_rename(int code)
{
	return code == ENOTSUP || code == ENOSYS || code == EXDEV;
}

/* It replaces nothing, since a failure would then lose the old file. */
static int copy_file(int from_fd, const char *from, int to_fd, const char *to)
{
	AUTO_CLOSE int in = openat(from_fd, from, O_RDONLY | O_CLOEXEC);
	struct stat status;
	ssize_t sent;
	int out, code;

	if (in < 0 || fstat(in, &status))
		return -1;
	out = openat(to_fd, to, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, status.st_mode & 0777);
	if (out < 0)
		return -1;
	do
		sent = TEMP_FAILURE_RETRY(sendfile(out, in, NULL, GIB));
	while (sent > 0);
	code = sent || TEMP_FAILURE_RETRY(fsync(out)) ? errno : 0;
	if (close(out) && !code)
		code = errno;
	unlinkat(code ? to_fd : from_fd, code ? to : from, 0);
	errno = code;
	return code ? -1 : 0;
}

/* Readers take a folder for a checkpoint once it has weights, or all that an index names. */
int temp_turn(const char *name)
{
	return format_is_description(name) ? 2 : has_suffix(name, ".safetensors");
}

static int compare_turns(const void *a, const void *b)
{
	return COMPARE(temp_turn(*(char *const *)a), temp_turn(*(char *const *)b));
}

static int move(int from_fd, const char *from, int to_fd, const char *to);

/* After a failure, takes back what it has moved. */
static int move_entries(DIR *from, int to_fd)
{
	CLEANUP(string_list_free) struct string_list names = { 0 };
	size_t moved = 0;
	int code;

	for (const char *name; errno = 0, (name = next_name(from));)
		if (string_list_add(&names, name))
			return -1;
	if (errno || !names.count)
		return errno ? -1 : 0;
	qsort(names.items, names.count, sizeof(*names.items), compare_turns);
	while (moved < names.count &&
	       !move(dirfd(from), names.items[moved], to_fd, names.items[moved]))
		moved++;
	if (moved == names.count)
		return 0;
	for (code = errno; moved;)
		temp_remove(to_fd, names.items[--moved]);
	errno = code;
	return -1;
}

static int move_folder(DIR *from, int to_fd, const char *to)
{
	bool made = !mkdirat(to_fd, to, 0777);
	CLEANUP(closedirp) DIR *target = made || errno == EEXIST ? open_folder(to_fd, to) : NULL;
	int code = ENOTEMPTY;

	if (!target)
		return -1;
	if (!next_name(target))
		code = move_entries(from, dirfd(target)) ? errno : 0;
	if (code && made)
		unlinkat(to_fd, to, AT_REMOVEDIR);
	errno = code;
	return code ? -1 : 0;
}

static int move(int from_fd, const char *from, int to_fd, const char *to)
{
	CLEANUP(closedirp) DIR *folder = NULL;

	if (!renameat(from_fd, from, to_fd, to))
		return 0;
	/* gcsfuse says EMFILE of a folder with more files than it will rename. */
	if (!cannot_rename(errno) && errno != EMFILE)
		return -1;
	folder = open_folder(from_fd, from);
	if (!folder)
		return errno == ENOTDIR ? copy_file(from_fd, from, to_fd, to) : -1;
	if (move_folder(folder, to_fd, to))
		return -1;
	unlinkat(from_fd, from, AT_REMOVEDIR);
	return 0;
}

int temp_move(int folder_fd, const char *from, const char *to)
{
	return move(folder_fd, from, folder_fd, to);
}

/* ---- Sweeping ---- */

static bool has_changed_since(int folder_fd, const char *name, time_t since)
{
	CLEANUP(closedirp) DIR *folder = open_folder(folder_fd, name);
	struct stat status;

	if (fstatat(folder_fd, name, &status, AT_SYMLINK_NOFOLLOW) || status.st_mtime > since)
		return true;
	for (const char *inner; (inner = next_name(folder));)
		if (has_changed_since(dirfd(folder), inner, since))
			return true;
	return false;
}

/*
 * A writer holds a lock on its output. That may count only on its machine, or in its mount, so the
 * output of any other must also have lain untouched for long.
 */
static void remove_if_abandoned(int folder_fd, const char *name)
{
	AUTO_CLOSE int fd = openat(folder_fd, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
	time_t since = time(NULL) - ABANDONED_AFTER_S;
	char *rest;
	uint64_t domain = strtoull(name + strlen(TEMP_PREFIX), &rest, 16);
	uint64_t began = *rest == '-' ? strtoull(rest + 1, &rest, 16) : 0;
	bool local = domain && domain == lock_domain(folder_fd);

	if (fd < 0)
		return;
	if (flock(fd, LOCK_SH | LOCK_NB)) {
		if (errno == EWOULDBLOCK)
			return;
		local = false;
	}
	if (local || ((*rest != '-' || began <= (uint64_t)since) &&
		      !has_changed_since(folder_fd, name, since)))
		temp_remove(folder_fd, name);
}

void temp_sweep(int folder_fd)
{
	CLEANUP(closedirp) DIR *folder = open_folder(folder_fd, ".");

	for (const char *name; (name = next_name(folder));)
		if (format_is_temporary(name))
			remove_if_abandoned(folder_fd, name);
}
