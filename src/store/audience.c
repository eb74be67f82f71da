#include "store/audience.h"

#include <endian.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <stdio.h>
#include <sys/xattr.h>

#define RIGHTS ((unsigned)(R_OK | X_OK))
#define MAX_ACL_ENTRIES 512

struct audience audience_of(const struct stat *status)
{
	mode_t mode = status->st_mode;

	return (struct audience){ status->st_uid, status->st_gid, mode >> 6 & RIGHTS,
				  mode >> 3 & RIGHTS, mode & RIGHTS };
}

void audience_apply_acl(struct audience *audience, int fd)
{
	struct {
		struct posix_acl_xattr_header header;
		struct posix_acl_xattr_entry entries[MAX_ACL_ENTRIES];
	} acl;
	unsigned mask = audience->group; /* with an ACL, the mode's group bits are its mask */
	char path[32];
	ssize_t size;

	/* fgetxattr() refuses an O_PATH descriptor. */
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	size = getxattr(path, "system.posix_acl_access", &acl, sizeof(acl));
	if (size < 0 && errno != ENODATA && errno != ENOTSUP)
		audience->group = audience->other = 0;
	for (ssize_t i = 0; i < size / (ssize_t)sizeof(acl.entries[0]); i++) {
		unsigned tag = le16toh(acl.entries[i].e_tag);
		unsigned rights = le16toh(acl.entries[i].e_perm) & mask;

		if (tag == ACL_USER || tag == ACL_GROUP_OBJ)
			audience->group &= rights;
		if (tag == ACL_USER || tag == ACL_GROUP)
			audience->other &= rights;
	}
}

struct audience audience_with(struct audience audience, unsigned right)
{
	audience.owner = audience.owner & right ? RIGHTS : 0;
	audience.group = audience.group & right ? RIGHTS : 0;
	audience.other = audience.other & right ? RIGHTS : 0;
	return audience;
}

static bool treats_all_alike(const struct audience *audience)
{
	return audience->owner == audience->other && audience->group == audience->other;
}

/* Keeps the owner and group of `a`. Each of its classes gets the least that `b` may give it. */
static struct audience narrow(struct audience a, struct audience b)
{
	unsigned as_owner = a.uid == b.uid ? RIGHTS : b.owner, as_any = b.group & b.other;
	unsigned had = a.owner;

	a.owner &= a.uid == b.uid ? b.owner : as_any;
	a.group &= as_owner & (a.gid == b.gid ? b.group : as_any);
	a.other &= as_owner & (a.gid == b.gid ? b.other : as_any);
	if (a.uid != b.uid && (a.group & had & ~a.owner)) {
		/* The owner may get in as one of the group, which only the kernel can tell. */
		a = (struct audience){ 0, a.gid, RIGHTS, a.group & had, a.other & had };
	}
	return a;
}

struct audience audience_meet(struct audience a, struct audience b)
{
	return treats_all_alike(&a) && !treats_all_alike(&b) ? narrow(b, a) : narrow(a, b);
}

bool audience_admits(const struct audience *audience, uid_t uid, gid_t gid)
{
	if (uid == audience->uid)
		return audience->owner == RIGHTS;
	return audience->group == RIGHTS && (gid == audience->gid || audience->other == RIGHTS);
}

mode_t audience_mode(const struct audience *audience)
{
	return audience->owner << 6 | audience->group << 3 | audience->other;
}

bool audience_covers(struct audience a, struct audience b)
{
	struct audience both = narrow(b, a);

	return !memcmp(&both, &b, sizeof(b));
}

/* Those who have `right` to a file or folder. */
static struct audience audience_at(const char *path, unsigned right)
{
	AUTO_CLOSE int fd = open(path, O_PATH | O_CLOEXEC);
	struct audience audience;
	struct stat status;

	if (fd < 0 || fstat(fd, &status))
		return AUDIENCE_ROOT;
	audience = audience_of(&status);
	audience_apply_acl(&audience, fd);
	return audience_with(audience, right);
}

struct audience audience_of_path(const char *path, const char *name)
{
	AUTO_FREE char *given = NULL, *passed = NULL, *real = NULL;
	struct audience audience;

	if (path[0] != '/')
		return AUDIENCE_ALL;
	given = strndup(path, strlen(path) - strlen(name));
	passed = given ? realpath(given, NULL) : NULL;
	real = realpath(path, NULL);
	if (!passed || !real)
		return AUDIENCE_ROOT;
	audience = audience_at(real, R_OK);
	for (char *end; (end = strrchr(real, '/')) != real;) {
		size_t len = (size_t)(end - real);

		if (!strncmp(passed, real, len) && (!passed[len] || passed[len] == '/'))
			break;
		*end = '\0';
		audience = audience_meet(audience_at(real, X_OK), audience);
	}
	return audience;
}

mode_t audience_new_mode(struct audience audience, const char *path)
{
	AUTO_FREE char *copy = NULL;
	struct stat folder;

	if (audience.group && audience.other)
		return 0666;
	copy = strdup(path);
	if (!audience.group || !copy || stat(dirname(copy), &folder))
		return 0600;
	return (folder.st_mode & S_ISGID ? folder.st_gid : getegid()) == audience.gid ? 0660 : 0600;
}
