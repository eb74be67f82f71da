/* What a mount is asked to be: its paths and its options. */
#pragma once

#include <limits.h>

#include "base/options.h"

struct mount_config {
	char source[PATH_MAX], mountpoint[PATH_MAX];
	struct ckptfs_options *options; /* the caller's */
	bool foreground, keep_gpu;
	bool allow_other, auto_unmount, noexec;
	bool sloppy;	      /* ignore unknown options */
	uint64_t passthrough; /* bytes for images, or 0 */

	uid_t owner; /* who mounts */
	bool drops_root;
	uid_t uid; /* for run_as */
	gid_t gid;
	char user[LOGIN_NAME_MAX]; /* empty for a number that has no name */
};

/* Applies a list such as "keep_gpu,cache=8G". A backslash or double quotes protect a comma. */
int config_parse(struct mount_config *config, const char *list, struct ckptfs_error *err);
int config_set_paths(struct mount_config *config, const char *source, const char *mountpoint,
		     struct ckptfs_error *err);

static inline bool config_is_owner(const struct mount_config *config, uid_t uid)
{
	return uid == 0 || uid == config->owner || (config->drops_root && uid == config->uid);
}
