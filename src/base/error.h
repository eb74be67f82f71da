/*
 * The place that finds a fault describes it once, as "FILE: tensor 'NAME': cause"; callers pass
 * the code up. Messages may quote anything from a file: control characters and broken UTF-8 are
 * escaped here, and one that is too long loses its middle, so that the cause survives.
 */
#pragma once

#include <ckptfs/ckptfs.h>

#include "base/buf.h"

/* Records a failure in `err`, which may be NULL, and yields -code. The format may use %m. */
#define error_set(err, code, ...)                      \
	({                                             \
		int code_ = (code);                    \
		error_format(err, code_, __VA_ARGS__); \
		code_ > 0 ? -code_ : -EIO;             \
	})

#define error_no_memory(err) error_set(err, ENOMEM, "out of memory")

void error_format(struct ckptfs_error *err, int code, const char *format, ...) PRINTF_LIKE(3, 4);

/* -ENOMEM if anything could not be appended. */
static inline int buf_check(const struct buf *buf, struct ckptfs_error *err)
{
	return buf->failed ? error_no_memory(err) : 0;
}

/* Yields `rc`. If that is a failure, puts "CONTEXT: " before the recorded message. */
#define error_prefix(err, rc, ...)                             \
	({                                                     \
		int result_ = (rc);                            \
		if (result_ < 0)                               \
			error_format_prefix(err, __VA_ARGS__); \
		result_;                                       \
	})

void error_format_prefix(struct ckptfs_error *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* Yields `rc`. If that is a failure, records the index of the request at fault. */
static inline int error_in_request(struct ckptfs_error *err, int rc, size_t index)
{
	if (rc < 0 && err)
		err->request = (int64_t)index;
	return rc;
}

/* The first failure among threads that work together. Zero is the state without one. */
struct first_error {
	_Atomic int rc;
	struct ckptfs_error error;
};

/* Keeps `error` if `rc` is negative and the first such. */
void first_error_note(struct first_error *first, int rc, const struct ckptfs_error *error);
/* Once the threads are done: 0, or the failure, copied to `err`. */
int first_error_result(const struct first_error *first, struct ckptfs_error *err);
