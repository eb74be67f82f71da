/* run_as: the daemon mounts as root and then becomes another user. */
#pragma once

#include "fs/fs.h"

/* Acts as that user for a while, to try the source. */
int privileges_suspend(const struct mount_config *config, struct ckptfs_error *err);
int privileges_resume(const struct mount_config *config, struct ckptfs_error *err);
/* For good. */
int privileges_drop(const struct mount_config *config, struct ckptfs_error *err);

/* For run_as and auto_unmount: a child that keeps our rights, and unmounts when we are gone. */
struct keeper {
	pid_t pid; /* 0 if there is none */
	int lifeline;
};

int keeper_start(const struct fs *fs, struct keeper *keeper, struct ckptfs_error *err);
/* Has it run mountpoint_clear() now, and tells whether that removed a mount. */
bool keeper_dismiss(const struct keeper *keeper);
