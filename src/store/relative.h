/* References from one checkpoint to another, which hold when both are moved together. */
#pragma once

#include "store/path.h"

/* A new string: path_absolute(), and without links if it is local. Its last part may be missing. */
int path_real(const char *path, char **out, struct ckptfs_error *err);

/*
 * What leads from the folder that holds `from` to `to`: any number of "../", then names. Both are
 * real paths. -EXDEV if they lie in different places, such as two buckets.
 */
int path_refer(const char *from, const char *to, char **out, struct ckptfs_error *err);

/*
 * Follows a reference from the folder that holds `from`, by its text alone. -EBADMSG if it has
 * another form, or climbs above the top of the bucket, server or filesystem.
 */
int path_follow(const char *from, const char *reference, char **out, struct ckptfs_error *err);
