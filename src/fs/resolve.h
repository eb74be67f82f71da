/*
 * Follows a path of the source one name at a time. Left to the kernel, a symlink could lead the
 * daemon into its own mount, where it would wait for itself, or to a stranger's files.
 */
#pragma once

#include <limits.h>

#include "base/error.h"
#include "store/audience.h"

struct path_rules {
	const char *mountpoint;	     /* without symlinks */
	dev_t device;		     /* the mount's, once it exists */
	const char *source, *assets; /* what the mount was given; `assets` may be NULL */
	bool shared;		     /* other users get in */
};

struct resolved {
	char path[PATH_MAX]; /* without symlinks */
	struct stat status;
	struct audience
		audience; /* a file's readers get X_OK too, as it may be shown as a folder */
};

/*
 * The kernel has checked the caller against the folder `passed` and those above it; the audience
 * accounts for every other folder on the way. `passed` may be NULL. -EDEADLK if the path leads into
 * the mount; -EPERM if the mount is shared and a link leads to what its owner does not own.
 */
int path_resolve(const struct path_rules *rules, const char *path, const char *passed,
		 struct resolved *out, struct ckptfs_error *err);

/* Whether `path` is `folder` or lies under it, by their text. */
bool path_is_within(const char *path, const char *folder);
/* Into a buffer of PATH_MAX bytes. */
int path_under(char *out, const char *folder, const char *name, struct ckptfs_error *err);
