/* Ranges of remote files. Each request is tied to the version that the file was found with. */
#pragma once

#include "store/io.h"
#include "store/net/service.h"

/* A gap of this size costs a twentieth of a further request. */
#define REMOTE_GAP (256 * KIB)
/* The first request for a file brings this much: most headers, and most small files. */
#define REMOTE_HEAD (32 * KIB)

int remote_open(struct io *io, struct ckptfs_error *err);
int remote_fetch(struct io *io, struct ckptfs_error *err);
int remote_peek(struct io *io, void *to, size_t len, uint64_t offset, struct ckptfs_error *err);
void remote_expect(struct io *io, const struct file_range *ranges, size_t count);
/* Runs requests for files, beginning where redirects last led. */
int remote_run(struct http_request *requests, size_t count, struct ckptfs_error *err);
/* Keeps bytes that begin on a page for remote_peek(). */
void remote_keep(const struct file *file, uint64_t offset, const void *data, size_t len);
bool remote_is_kept(const struct file *file, uint64_t offset);
