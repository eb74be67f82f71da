/* The option `cache_dir`: the bytes of remote files, kept on a local disk. */
#pragma once

#include "store/io.h"

/* remote_fetch(), through `cache_dir` if there is one. */
int remote_read(struct io *io, struct ckptfs_error *err);
