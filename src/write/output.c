#include "write/output.h"

#include <dirent.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "format/format.h"

#define KERNEL_ID_LEN 8
#define ABANDONED_AFTER_S 3600

DEFINE_CLEANUP(DIR, closedir)

static int failed(const struct output *out, struct ckptfs_error *err)
{
	return error_set(err, errno, "%s: %m", out->path);
}

/* Names the running kernel, in all its containers alike. Without /proc it is a constant. */
struct kernel_id {
	char text[KERNEL_ID_LEN + 1];
};

static struct kernel_id kernel_id(void)
{
	AUTO_CLOSE int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
	struct kernel_id id = { 0 };

	return read(fd, id.text, KERNEL_ID_LEN) == KERNEL_ID_LEN ? id :
								   (struct kernel_id){ "--------" };
}

static DIR *list_folder(int fd)
{
	int own = openat(fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	DIR *folder = own < 0 ? NULL : fdopendir(own);

	if (!folder)
		closep(&own);
	return folder;
}

static void remove_temp(int parent_fd, const char *name, int fd, bool is_folder)
{
	CLEANUP(closedirp) DIR *folder = is_folder ? list_folder(fd) : NULL;

	for (const struct dirent *entry; folder && (entry = readdir(folder));)
		unlinkat(fd, entry->d_name, 0);
	unlinkat(parent_fd, name, is_folder ? AT_REMOVEDIR : 0);
}

/*
 * A writer holds a lock on its output. Network filesystems may keep locks to one machine, so the
 * output of another kernel must also have lain untouched for long.
 */
static void remove_if_abandoned(int folder_fd, const char *name)
{
	AUTO_CLOSE int fd = openat(folder_fd, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
	struct kernel_id id = kernel_id();
	bool local = id.text[0] != '-' &&
		     !strncmp(name + strlen(OUTPUT_TEMP_PREFIX), id.text, KERNEL_ID_LEN);
	struct stat status;

	if (fd < 0 || fstat(fd, &status))
		return;
	if (flock(fd, LOCK_SH | LOCK_NB)) {
		if (errno == EWOULDBLOCK)
			return;
		local = false;
	}
	if (local || time(NULL) - status.st_mtime > ABANDONED_AFTER_S)
		remove_temp(folder_fd, name, fd, S_ISDIR(status.st_mode));
}

static void sweep(int folder_fd)
{
	CLEANUP(closedirp) DIR *folder = list_folder(folder_fd);

	for (const struct dirent *entry; folder && (entry = readdir(folder));)
		if (format_is_temporary(entry->d_name))
			remove_if_abandoned(folder_fd, entry->d_name);
}

static const char *last_component(const char *path)
{
	const char *slash = strrchr(path, '/');

	return slash ? slash + 1 : path;
}

/* 1 if made and locked; 0 if another process swept it away before the lock was taken. */
static int try_create(struct output *out, const char *parent, mode_t mode, struct ckptfs_error *err)
{
	const char *name;
	uint64_t random;
	struct stat status;

	closep(&out->fd);
	out->fd = -1;
	free(TAKE(out->temp));
	if (getrandom(&random, sizeof(random), 0) < 0)
		return failed(out, err);
	if (asprintf(&out->temp, "%s/" OUTPUT_TEMP_PREFIX "%s-%016" PRIx64, parent,
		     kernel_id().text, random) < 0) {
		out->temp = NULL;
		return error_no_memory(err);
	}
	name = last_component(out->temp);
	if (out->is_folder && mkdirat(out->parent_fd, name, mode))
		return failed(out, err);
	out->fd = openat(out->parent_fd, name,
			 O_CLOEXEC | (out->is_folder ? O_DIRECTORY : O_RDWR | O_CREAT | O_EXCL),
			 mode);
	if (out->fd < 0)
		return out->is_folder && errno == ENOENT ? 0 : failed(out, err);
	(void)TEMP_FAILURE_RETRY(flock(out->fd, LOCK_EX));
	return !fstatat(out->parent_fd, name, &status, 0) || errno != ENOENT;
}

static bool is_empty_folder(const char *path)
{
	CLEANUP(closedirp) DIR *folder = opendir(path);

	for (const struct dirent *entry; folder && (entry = readdir(folder));)
		if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
			return false;
	return folder != NULL;
}

static bool is_in_use(const char *folder, const struct stat *status)
{
	struct statx details;
	struct stat current;

	return (!stat(".", &current) && current.st_dev == status->st_dev &&
		current.st_ino == status->st_ino) ||
	       (!statx(AT_FDCWD, folder, 0, 0, &details) &&
		details.stx_attributes & STATX_ATTR_MOUNT_ROOT);
}

/* Refuses at the start what the rename would refuse at the end, and devices such as /dev/null. */
static int check_replaced(const struct output *out, const struct stat *old,
			  struct ckptfs_error *err)
{
	if (out->is_folder && !is_empty_folder(out->path))
		return error_set(err, EEXIST, "%s: exists and is not an empty folder", out->path);
	if (out->is_folder && is_in_use(out->path, old))
		return error_set(
			err, EBUSY,
			"%s: is a mount point or the current folder; name a new folder in it",
			out->path);
	if (!out->is_folder && !S_ISREG(old->st_mode))
		return error_set(err, S_ISDIR(old->st_mode) ? EISDIR : EEXIST,
				 "%s: exists and is not a regular file", out->path);
	return 0;
}

/* What replaces a file is open to nobody who could not use the old one. */
static void inherit_access(int fd, const struct stat *old)
{
	bool same_group = !fchown(fd, old->st_uid, old->st_gid) || !fchown(fd, -1, old->st_gid);

	fchmod(fd, old->st_mode & (same_group ? 0777 : 0707));
}

static int create(struct output *out, const char *path, bool is_folder, struct ckptfs_error *err)
{
	/* A folder cannot be renamed over a link to one. */
	AUTO_FREE char *copy = (is_folder ? realpath(path, NULL) : NULL) ?: strdup(path);
	mode_t mode = is_folder ? 0777 : 0666;
	const char *parent;
	struct stat old;
	bool replaces;
	int made = 0;

	*out = (struct output){ copy ? strdup(copy) : NULL, .fd = -1, .parent_fd = -1,
				.is_folder = is_folder };
	if (!copy || !out->path)
		return error_no_memory(err);
	for (size_t len = strlen(copy); is_folder && len > 1 && copy[len - 1] == '/'; len--)
		out->path[len - 1] = '\0';
	replaces = !stat(out->path, &old);
	if (replaces)
		TRY(check_replaced(out, &old, err));
	else if (errno != ENOENT || !*last_component(out->path))
		return failed(out, err);
	parent = dirname(copy);
	out->parent_fd = open(parent, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (out->parent_fd < 0)
		return failed(out, err);
	sweep(out->parent_fd);
	while (!made)
		made = try_create(out, parent, replaces ? mode & 0700 : mode, err);
	TRY(made);
	if (replaces)
		inherit_access(out->fd, &old);
	return 0;
}

int output_open(struct output *out, const char *path, bool direct, struct ckptfs_error *err)
{
	TRY(create(out, path, false, err));
	if (direct)
		fcntl(out->fd, F_SETFL, O_DIRECT);
	return 0;
}

int output_open_folder(struct output *out, const char *path, struct ckptfs_error *err)
{
	return create(out, path, true, err);
}

int output_reserve(const struct output *out, uint64_t size, struct ckptfs_error *err)
{
	int rc;

	if (!TEMP_FAILURE_RETRY(fallocate(out->fd, 0, 0, (off_t)size)) ||
	    (errno != ENOSPC && errno != EDQUOT && errno != EFBIG))
		return 0;
	rc = failed(out, err);
	/* The part that was allocated would keep the disk full for everyone. */
	return ftruncate(out->fd, 0) ? failed(out, err) : rc;
}

int output_write(const struct output *out, const void *data, size_t len, uint64_t offset,
		 struct ckptfs_error *err)
{
	bool refused = false;

	for (size_t done = 0; done < len;) {
		ssize_t put = TEMP_FAILURE_RETRY(pwrite(out->fd, (const char *)data + done,
							len - done, (off_t)(offset + done)));

		if (put > 0) {
			done += (size_t)put;
		} else if (put < 0 && errno == EINVAL && !refused) {
			refused = true;
			fcntl(out->fd, F_SETFL, 0);
		} else {
			errno = put ? errno : ENOSPC;
			return failed(out, err);
		}
	}
	return 0;
}

/* Some filesystems cannot sync a folder, and say so with EINVAL. */
static bool synced(int fd, bool is_folder)
{
	return !TEMP_FAILURE_RETRY(fsync(fd)) || (is_folder && errno == EINVAL);
}

int output_publish(struct output *out, uint64_t size, struct ckptfs_error *err)
{
	if ((!out->is_folder && TEMP_FAILURE_RETRY(ftruncate(out->fd, (off_t)size))) ||
	    !synced(out->fd, out->is_folder) ||
	    renameat(out->parent_fd, last_component(out->temp), out->parent_fd,
		     last_component(out->path)))
		return failed(out, err);
	out->published = true;
	if (!synced(out->parent_fd, true))
		return error_set(err, errno, "%s: written, but its folder could not be synced: %m",
				 out->path);
	return 0;
}

void output_close(struct output *out)
{
	if (!out->path)
		return;
	if (out->temp && !out->published)
		remove_temp(out->parent_fd, last_component(out->temp), out->fd, out->is_folder);
	closep(&out->fd);
	closep(&out->parent_fd);
	free(out->path);
	free(out->temp);
	*out = (struct output){ 0 };
}
