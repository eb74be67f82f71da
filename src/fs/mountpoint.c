#include "fs/mountpoint.h"

#include <limits.h>
#include <mntent.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/wait.h>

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

static bool is_dead(const char *path)
{
	struct statfs status;

	return statfs(path, &status) && (errno == ENOTCONN || errno == ECONNABORTED);
}

static int unmount_as_user(const char *path, bool lazily, struct ckptfs_error *err)
{
	const char *command[] = { "fusermount3", lazily ? "-uz" : "-u", "--", path, NULL };
	int status, code;
	pid_t child;

	code = posix_spawnp(&child, command[0], NULL, NULL, (char **)command, environ);
	if (code)
		return error_set(err, code, "%s: cannot run fusermount3: %s", path, strerror(code));
	if (TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0 || status)
		return error_set(err, EPERM, "%s: fusermount3 could not unmount it", path);
	return 0;
}

static int unmount(const char *path, bool lazily, struct ckptfs_error *err)
{
	if (!umount2(path, UMOUNT_NOFOLLOW | (lazily ? MNT_DETACH : 0)))
		return 0;
	if (errno == EPERM)
		return unmount_as_user(path, lazily, err);
	if (errno == EBUSY)
		return error_set(err, EBUSY, "%s: is in use; 'fuser -m' shows by whom", path);
	return error_set(err, errno, "%s: %m", path);
}

int mountpoint_unmount(const char *path, struct ckptfs_error *err)
{
	int ours = is_ours(path, err);

	TRY(ours);
	if (!ours)
		return error_set(err, EINVAL, "%s: is not a ckptfs mount", path);
	return unmount(path, is_dead(path), err);
}

int mountpoint_prepare(const char *path, struct ckptfs_error *err)
{
	int ours = is_ours(path, err);
	struct stat status;

	TRY(ours);
	if (ours && !is_dead(path))
		return error_set(err, EBUSY, "%s: is a ckptfs mount already", path);
	if (ours)
		TRY(unmount(path, true, err));
	if (stat(path, &status))
		return error_set(err, errno, "%s: %m", path);
	return S_ISDIR(status.st_mode) ? 0 : error_set(err, ENOTDIR, "%s: is not a folder", path);
}
