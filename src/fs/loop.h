/* The daemon's threads: libfuse's, and the caller's, which keeps house and takes the signals. */
#pragma once

#include "fs/fs.h"

/* From here on, SIGTERM, SIGINT and SIGHUP wait for loop_run(). */
void loop_hold_signals(void);
/* Calls `ready`, and serves until the mount is undone or one of those signals arrives. */
int loop_run(struct fs *fs, void (*ready)(void *arg), void *arg, struct ckptfs_error *err);
