/* run_as: the daemon mounts as root and then becomes another user. */
#pragma once

#include "fs/config.h"

/* Acts as that user for a while, to try the source. */
int privileges_suspend(const struct mount_config *config, struct ckptfs_error *err);
int privileges_resume(const struct mount_config *config, struct ckptfs_error *err);
/* For good. */
int privileges_drop(const struct mount_config *config, struct ckptfs_error *err);
