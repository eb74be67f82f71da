/* Goes through the checkpoints under a command's PATH, in a mount or on a plain path. */
#pragma once

#include "base/error.h"

#define VISIT_ENOUGH (-EALREADY) /* from `act`: ends the walk early, which returns it */

/* The caller sets the first two fields and zeroes the rest. */
struct visitor {
	const char *root;
	int (*act)(struct visitor *visitor, const char *path, struct ckptfs_error *err);
	bool in_mount;
	size_t visited, failed;
};

/* A step that is still being saved is passed over. One that fails does not stop the others. */
int visit_checkpoints(struct visitor *visitor, struct ckptfs_error *err);
/* -ENODATA unless the walk met a checkpoint. */
int visit_found_any(const struct visitor *visitor, struct ckptfs_error *err);

/* False if the path is in no ckptfs mount, or the ioctl fails. */
bool ask_mount(const char *path, unsigned long command, void *answer);
