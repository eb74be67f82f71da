/* Mount points, whose daemon may be dead. */
#pragma once

#include "base/error.h"

#define MOUNT_SUBTYPE "ckptfs"

/* The path without symlinks, into a buffer of PATH_MAX bytes. */
int mountpoint_find(const char *given, char *path, struct ckptfs_error *err);
/* Removes the uppermost mount there if it is a dead ckptfs mount, and then yields 1. */
int mountpoint_clear(const char *path, struct ckptfs_error *err);
/* Clears a dead mount there, and makes sure that it is a folder without a live one. */
int mountpoint_prepare(const char *path, struct ckptfs_error *err);
/* Refuses anything but a ckptfs mount. A dead one goes even if it is in use. */
int mountpoint_unmount(const char *path, struct ckptfs_error *err);
