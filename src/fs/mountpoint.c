#include "fs/mountpoint.h"

#include <fcntl.h>
#include <limits.h>
#include <mntent.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/wait.h>

/* A prefill may keep the mount busy for a moment after its reader has gone. */
#define UNMOUNT_TRIES 10
#define RETRY_US 50000

int mountpoint_find(const char *given, char *path, struct ckptfs_error *err)
{
	AUTO_FREE char *bare = strdup(given);

	if (!bare)
		return error_no_memory(err);
	/* With a final slash, realpath() would ask the mount whether it is a folder. */
	for (size_t len = strlen(bare); len > 1 && bare[len - 1] == '/'; len--)
		bare[len - 1] = '\0';
	return realpath(bare, path) ? 0 : error_set(err, errno, "%s: %m", given);
}

/* 1 if the uppermost mount at the path is one of ours. */
static int is_ours(const char *path, struct ckptfs_error *err)
{
	FILE *table = setmntent("/proc/self/mounts", "r");
	char line[9 * PATH_MAX]; /* two paths, of which every byte may be escaped */
	struct mntent entry;
	bool ours = false;

	if (!table)
		return error_set(err, errno, "/proc/self/mounts: %m");
	while (getmntent_r(table, &entry, line, sizeof(line)))
		if (!strcmp(entry.mnt_dir, path))
			ours = !strcmp(entry.mnt_type, "fuse." MOUNT_SUBTYPE);
	endmntent(table);
	return ours;
}

static int unmount_as_user(const char *path, const char *flags, struct ckptfs_error *err)
{
	const char *command[] = { "fusermount3", flags, "--", path, NULL };
	int status, code;
	pid_t child;

	code = posix_spawnp(&child, command[0], NULL, NULL, (char **)command, environ);
	if (code)
		return error_set(err, code, "%s: cannot run fusermount3: %s", path, strerror(code));
	if (TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0 || status)
		return error_set(err, EPERM, "%s: fusermount3 could not unmount it", path);
	return 0;
}

/* After umount2() has failed. `flags` are for fusermount3. */
static int unmount_otherwise(const char *path, const char *flags, struct ckptfs_error *err)
{
	if (errno == EPERM)
		return unmount_as_user(path, flags, err);
	if (errno == EBUSY)
		return error_set(err, EBUSY, "%s: is in use; 'fuser -m' shows by whom", path);
	return error_set(err, errno, "%s: %m", path);
}

/*
 * 1 if it did. The mount is named by a descriptor, since by now someone else may have removed it
 * and left the path to the filesystem below.
 */
static int detach_if_dead(const char *path, struct ckptfs_error *err)
{
	AUTO_CLOSE int fd = open(path, O_PATH | O_CLOEXEC);
	struct statfs status;
	char name[32];

	if (fd < 0 || !fstatfs(fd, &status) || (errno != ENOTCONN && errno != ECONNABORTED))
		return 0;
	snprintf(name, sizeof(name), "/proc/self/fd/%d", fd);
	if (umount2(name, MNT_DETACH) && errno != EINVAL)
		TRY(unmount_otherwise(path, "-uz", err));
	return 1;
}

int mountpoint_clear(const char *path, struct ckptfs_error *err)
{
	int ours = is_ours(path, err);

	return ours > 0 ? detach_if_dead(path, err) : ours;
}

static int unmount_live(const char *path, const char *flags, struct ckptfs_error *err)
{
	return umount2(path, UMOUNT_NOFOLLOW) ? unmount_otherwise(path, flags, err) : 0;
}

int mountpoint_unmount(const char *path, struct ckptfs_error *err)
{
	int rc = is_ours(path, err);

	TRY(rc);
	if (!rc)
		return error_set(err, EINVAL, "%s: is not a ckptfs mount", path);
	TRY(rc = detach_if_dead(path, err));
	if (rc)
		return 0;
	for (int tries = 1; tries < UNMOUNT_TRIES; tries++, usleep(RETRY_US))
		if (unmount_live(path, "-uq", NULL) == 0)
			return 0;
	return unmount_live(path, "-u", err);
}

int mountpoint_prepare(const char *path, struct ckptfs_error *err)
{
	struct stat status;
	int ours;

	TRY(mountpoint_clear(path, err));
	TRY(ours = is_ours(path, err));
	if (ours)
		return error_set(err, EBUSY, "%s: is a ckptfs mount already", path);
	if (stat(path, &status))
		return error_set(err, errno, "%s: %m", path);
	return S_ISDIR(status.st_mode) ? 0 : error_set(err, ENOTDIR, "%s: is not a folder", path);
}
