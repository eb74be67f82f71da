/* For run_as and auto_unmount: a child that keeps our rights, and unmounts when we are gone. */
#pragma once

#include "fs/fs.h"

struct keeper {
	pid_t pid; /* 0 if there is none */
	int lifeline;
};

int keeper_start(const struct fs *fs, struct keeper *keeper, struct ckptfs_error *err);
/* Has it run mountpoint_clear() now, and tells whether that removed a mount. */
bool keeper_dismiss(const struct keeper *keeper);
