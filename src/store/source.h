/* What a parser reads through: a file, a range of a store, or memory. */
#pragma once

#include "base/error.h"

struct source {
	const char *name; /* for messages */
	uint64_t size;
	/* The range lies within `size`: call it through source_read(). */
	int (*read)(const struct source *source, void *to, size_t len, uint64_t offset,
		    struct ckptfs_error *err);
	/* For `read`. */
	const void *data;
	struct io *io;
	uint64_t offset;
};

struct source source_of_memory(const char *name, const void *data, size_t size);

/* -EBADMSG, saying that the source is cut short, if the range runs past its end. */
int source_read(const struct source *source, void *to, size_t len, uint64_t offset,
		struct ckptfs_error *err);
