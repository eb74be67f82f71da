#include "fs/privileges.h"

#include <grp.h>

static int failed(struct ckptfs_error *err)
{
	return error_set(err, errno, "run_as: %m");
}

int privileges_suspend(const struct mount_config *config, struct ckptfs_error *err)
{
	if (!config->drops_root)
		return 0;
	if ((*config->user ? initgroups(config->user, config->gid) : setgroups(0, NULL)) ||
	    setegid(config->gid) || seteuid(config->uid))
		return failed(err);
	return 0;
}

int privileges_resume(const struct mount_config *config, struct ckptfs_error *err)
{
	return config->drops_root && (seteuid(0) || setegid(getgid())) ? failed(err) : 0;
}

int privileges_drop(const struct mount_config *config, struct ckptfs_error *err)
{
	return config->drops_root && (setgid(config->gid) || setuid(config->uid)) ? failed(err) : 0;
}
