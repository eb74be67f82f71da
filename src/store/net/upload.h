/*
 * New objects in a bucket. Their parts are sent side by side while they are written, and nobody
 * sees any of them until all have arrived and are published. One thread at a time may use it.
 */
#pragma once

#include "base/options.h"

struct upload;
struct upload_file;

/* NULL when out of memory. */
struct upload *upload_new(void);
/* Unless it was published, aborts it and deletes what it has made new. Cannot be cancelled. */
void upload_free(struct upload *upload);

/* The files of one `turn` appear together, after all those of a lower one. */
int upload_add(struct upload *upload, const char *url, int turn, struct upload_file **out,
	       struct ckptfs_error *err);
/* It may replace only the version with this tag or, if that is empty, nothing. Else -EEXIST. */
void upload_require(struct upload_file *file, const char *tag);
/* Before any write: the most that it will hold, which decides the size of its parts. */
void upload_reserve(struct upload_file *file, uint64_t size);
/* These two may report the failure of an earlier part. A file must end before another begins. */
int upload_append(struct upload_file *file, const void *data, size_t len, struct ckptfs_error *err);
int upload_end(struct upload_file *file, struct ckptfs_error *err);

int upload_publish(struct upload *upload, struct ckptfs_error *err);
