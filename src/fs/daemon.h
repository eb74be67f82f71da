/* Serves a mount in the foreground or the background. */
#pragma once

#include "fs/config.h"

/*
 * In the background, this returns twice: in the caller once the mount works or has failed, and in
 * the daemon when the mount ends. Call it before starting any thread.
 */
int daemon_run(const struct mount_config *config, struct ckptfs_error *err);
