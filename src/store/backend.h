/* A back end is one kind of place where files lie. */
#pragma once

#include "store/io.h"

struct backend {
	uint64_t gap;	    /* the largest that costs less to read than a further request does */
	unsigned width;	    /* the threads that it takes to fill the link; 0 if the usual ones do */
	bool names_tensors; /* its messages do already */

	/* These work on io->file. */
	int (*open)(struct io *io, struct ckptfs_error *err);
	void (*close)(struct io *io);
	int (*check)(struct io *io, struct ckptfs_error *err);
	/* Reads the spans in io->queue, which the page cache lacks, and may use them up. */
	int (*read)(struct io *io, struct ckptfs_error *err);
	/* Reads any range within the file, for a parser. */
	int (*peek)(struct io *io, void *to, size_t len, uint64_t offset, struct ckptfs_error *err);
};

static inline void io_count(struct io *io, unsigned paths, uint64_t disk, uint64_t page_cache)
{
	struct tally *tally = io->policy.tally;

	if (tally) {
		tally->paths |= paths;
		tally->disk += disk;
		tally->page_cache += page_cache;
	}
}
