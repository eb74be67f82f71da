/* What a server has at a path: from its folder's listing, or from the first bytes of the file. */
#pragma once

#include "store/net/service.h"

int remote_stat(const struct backend *backend, const char *path, struct stat *status,
		struct ckptfs_error *err);
int remote_list(const struct backend *backend, const char *path, size_t limit,
		struct string_list *names, struct ckptfs_error *err);
int remote_find(struct file *file, struct io *io, struct ckptfs_error *err);
int remote_recheck(const struct file *file, struct ckptfs_error *err);
