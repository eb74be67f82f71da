/* The life of a mount. */
#pragma once

#include "fs/config.h"

/*
 * Mounts, calls `ready` once the mount works, and serves it until it is unmounted or SIGTERM,
 * SIGINT or SIGHUP arrives.
 */
int serve(const struct mount_config *config, void (*ready)(void *arg), void *arg,
	  struct ckptfs_error *err);
