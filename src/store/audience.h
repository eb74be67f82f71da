/*
 * Who may read something. A file of the mount, or a pack, stands for many files and folders, so
 * it shows an owner, a group and a mode that admit nobody whom one of those would turn away.
 */
#pragma once

#include <sys/stat.h>

#include "base/util.h"

struct audience {
	uid_t uid;
	gid_t gid;
	unsigned owner, group, other; /* each a set of R_OK and X_OK */
};

#define AUDIENCE_ALL ((struct audience){ 0, 0, R_OK | X_OK, R_OK | X_OK, R_OK | X_OK })
#define AUDIENCE_ROOT ((struct audience){ 0, 0, R_OK | X_OK, 0, 0 })

/* By the mode alone. */
struct audience audience_of(const struct stat *status);
/* Takes away what the ACL of the open file denies. What an ACL grants is not passed on. */
void audience_apply_acl(struct audience *audience, int fd);
/* Every right for those who have `right`, and none for the rest. */
struct audience audience_with(struct audience audience, unsigned right);
/* Those whom both admit, or as many of them as one owner, group and mode can describe. */
struct audience audience_meet(struct audience a, struct audience b);
/* Whether a user has every right, whichever further groups they are in. */
bool audience_admits(const struct audience *audience, uid_t uid, gid_t gid);
mode_t audience_mode(const struct audience *audience);
/* Whether `a` admits all whom `b` does. */
bool audience_covers(struct audience a, struct audience b);

/*
 * Who may read the file at `path`, which ends in `name`, of those who get to where `name` begins.
 * Folders further on, or on the way to a link's target, may keep some out. A URL has no modes.
 */
struct audience audience_of_path(const char *path, const char *name);
/* The widest mode with which a new file at `path` is open to nobody else. */
mode_t audience_new_mode(struct audience audience, const char *path);
