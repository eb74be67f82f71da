#include "fs/resolve.h"

#include <fcntl.h>
#include <stdio.h>

#include "store/path.h"

#define MAX_LINKS 40 /* as in the kernel */

struct walk {
	const struct path_rules *rules;
	const char *whole, *passed;
	struct resolved *at;
	int fd; /* of `at`, so that renaming a folder meanwhile cannot fool the checks */
	unsigned links;
	struct audience reach;
};

bool path_is_within(const char *path, const char *folder)
{
	size_t len = strcmp(folder, "/") ? strlen(folder) : 0;

	return !strncmp(path, folder, len) && (!path[len] || path[len] == '/');
}

int path_under(char *out, const char *folder, const char *name, struct ckptfs_error *err)
{
	AUTO_FREE char *path = path_join(folder, name);

	if (!path)
		return error_no_memory(err);
	if (snprintf(out, PATH_MAX, "%s", path) >= PATH_MAX)
		return error_set(err, ENAMETOOLONG, "%s/%s: the path is too long", folder, name);
	return 0;
}

static struct audience audience_here(const struct walk *walk)
{
	struct audience audience = audience_of(&walk->at->status);

	if (walk->rules->shared)
		audience_apply_acl(&audience, walk->fd);
	return audience;
}

static int into_mount(const struct walk *walk, struct ckptfs_error *err)
{
	return error_set(err, EDEADLK, "%s: leads into the mount itself", walk->whole);
}

static int follow(struct walk *walk, const char *path, struct ckptfs_error *err);

// NOLINTNEXTLINE(misc-no-recursion): at most MAX_LINKS deep
static int follow_link(struct walk *walk, int fd, uid_t owner, struct ckptfs_error *err)
{
	char target[PATH_MAX] = "";

	if (++walk->links > MAX_LINKS)
		return error_set(err, ELOOP, "%s: too many levels of symlinks", walk->whole);
	if (readlinkat(fd, "", target, sizeof(target) - 1) < 0)
		return error_set(err, errno, "%s: %m", walk->whole);
	TRY(follow(walk, target, err));
	if (walk->rules->shared && walk->at->status.st_uid != owner)
		return error_set(
			err, EPERM,
			"%s: with allow_other, a symlink must have the same owner as its target",
			walk->whole);
	return 0;
}

/* Moves to `name`, whose whole path is `path`. */
// NOLINTNEXTLINE(misc-no-recursion)
static int enter(struct walk *walk, const char *name, const char *path, struct ckptfs_error *err)
{
	AUTO_CLOSE int fd = -1;
	struct stat status;
	int left = walk->fd;

	if (!strcmp(path, walk->rules->mountpoint))
		return into_mount(walk, err);
	/* Only O_DIRECTORY sets off an automount. */
	fd = openat(walk->fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC | O_DIRECTORY);
	if (fd < 0 && errno == ENOTDIR)
		fd = openat(walk->fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
	if (fd < 0 || fstat(fd, &status))
		return error_set(err, errno, "%s: %m", walk->whole);
	if (status.st_dev == walk->rules->device)
		return into_mount(walk, err);
	if (S_ISLNK(status.st_mode))
		return follow_link(walk, fd, status.st_uid, err);
	walk->fd = fd;
	fd = left;
	walk->at->status = status;
	snprintf(walk->at->path, PATH_MAX, "%s", path);
	return 0;
}

// NOLINTNEXTLINE(misc-no-recursion)
static int follow(struct walk *walk, const char *path, struct ckptfs_error *err)
{
	char names[PATH_MAX], next[PATH_MAX], *rest = names;

	snprintf(names, sizeof(names), "%s", path);
	if (*path == '/')
		TRY(enter(walk, "/", "/", err));
	for (const char *name; (name = strsep(&rest, "/"));) {
		const char *here = walk->at->path;

		if (!*name || !strcmp(name, "."))
			continue;
		if (walk->rules->shared && !(walk->passed && path_is_within(walk->passed, here)))
			walk->reach = audience_meet(audience_with(audience_here(walk), X_OK),
						    walk->reach);
		if (!strcmp(name, ".."))
			snprintf(next, sizeof(next), "%.*s",
				 MAX((int)(strrchr(here, '/') - here), 1), here);
		else
			TRY(path_under(next, here, name, err));
		TRY(enter(walk, name, next, err));
	}
	return 0;
}

/* The daemon's credentials reach further than what it was told to show, and only for its user. */
static int resolve_url(const struct path_rules *rules, const char *path, struct resolved *out,
		       struct ckptfs_error *err)
{
	TRY(path_stat(path, &out->status, err));
	snprintf(out->path, PATH_MAX, "%s", path);
	out->audience = audience_with(audience_of(&out->status), R_OK);
	if (!path_is_within(path, rules->source) &&
	    !(rules->assets && path_is_within(path, rules->assets)))
		out->audience.group = out->audience.other = 0;
	return 0;
}

int path_resolve(const struct path_rules *rules, const char *path, const char *passed,
		 struct resolved *out, struct ckptfs_error *err)
{
	struct walk walk = { rules, path, passed, out, -1, 0, AUDIENCE_ALL };
	int rc;

	if (path_is_url(path))
		return resolve_url(rules, path, out, err);
	rc = follow(&walk, path, err);
	if (rc == 0) {
		struct audience own = audience_here(&walk);

		if (!S_ISDIR(out->status.st_mode))
			own = audience_with(own, R_OK);
		out->audience = audience_meet(own, walk.reach);
	}
	closep(&walk.fd);
	return rc;
}
