/* Keeps a base from being replaced while a delta beside it stands on it. */
#pragma once

#include "base/error.h"

/* -EEXIST if the file exists, and is such a base or a file of one. */
int refuse_if_needed(const char *path, struct ckptfs_error *err);
