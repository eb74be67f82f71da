/* run_as: a daemon that needs root only to mount and unmount. Without the option these do nothing.
 */
#pragma once

#include "fs/fs.h"

/* Acts as the user, or as root again. */
int privileges_suspend(const struct mount_config *config, struct ckptfs_error *err);
int privileges_resume(const struct mount_config *config, struct ckptfs_error *err);

/* A process that stays root in order to unmount when the daemon ends, however it does. */
struct keeper {
	pid_t pid; /* 0 if there is none */
	int lifeline;
};

/* Starts the keeper and gives up root for good. */
int privileges_drop(const struct fs *fs, struct keeper *keeper, struct ckptfs_error *err);
/* Has the keeper unmount, and waits for that. */
void keeper_dismiss(struct keeper *keeper);
