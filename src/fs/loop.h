/* The daemon's threads: libfuse's, and the caller's, which keeps house and takes the signals. */
#pragma once

#include "fs/fs.h"

/* From here on, SIGTERM, SIGINT and SIGHUP wait for loop_run(). */
void loop_hold_signals(void);

enum loop_end { LOOP_SIGNALLED, LOOP_DISCONNECTED };

/* Calls `ready`, and serves until one of those signals or the end of the connection. */
int loop_run(struct fs *fs, void (*ready)(void *arg), void *arg, struct ckptfs_error *err);
