/*
 * New objects in a bucket. Their parts are sent side by side while they are written, and nobody
 * sees any of them until all have arrived and are published.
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
/*
 * Only this is thread-safe. Each byte is written once, and a part stays in memory until it is full,
 * so writes should begin about in order. It may report the failure of an earlier part.
 */
int upload_write(struct upload_file *file, const void *data, size_t len, uint64_t offset,
		 struct ckptfs_error *err);
int upload_end(struct upload_file *file, uint64_t size, struct ckptfs_error *err);

int upload_publish(struct upload *upload, struct ckptfs_error *err);
