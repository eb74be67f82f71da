/* The FUSE operations. Each has a thread to itself for as long as it takes. */
#pragma once

#include "fs/fs.h"

extern const struct fuse_lowlevel_ops fs_operations;
