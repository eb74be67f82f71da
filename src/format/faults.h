/* How readers report what is wrong with an entry. */
#pragma once

#include "catalog/build.h"

/* True of failures that come from a file's content and not from the system. */
static inline bool is_bad_content(int rc)
{
	return rc == -EBADMSG || rc == -ENOTSUP || rc == -EFBIG;
}

/*
 * Reports a tensor that cannot be read. If it is merely unsupported, the failure is put off:
 * opening fails with it unless the options leave the tensor out.
 */
int unsupported_add(struct catalog *catalog, const char *where, const char *name, size_t len,
		    const struct ckptfs_error *fault, struct ckptfs_error *err);
/* Call it once the options are applied. */
int unsupported_check(const struct catalog *catalog, struct ckptfs_error *err);

/* Yields `rc`. If that is a failure, makes its message "PATH: KIND 'NAME': cause". */
int blame_entry(struct ckptfs_error *err, int rc, const char *path, const char *kind,
		const char *name);
