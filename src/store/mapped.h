/*
 * Reads a file where it lies in the page cache, which saves the copy that pread makes. A mapped
 * file that shrinks raises SIGBUS, and only a program may handle that, so a library never maps.
 */
#pragma once

#include <signal.h>

#include "store/io.h"

/* Takes over SIGBUS for the process. Until this is called, mapped_find() finds nothing. */
void mapped_allow(void);

/* One thread's mapping of one file. Set `io`, which it needs to itself, and zero the rest. */
struct mapped {
	struct io *io;
	/* private */
	uint8_t *data;
	uint64_t size;
	uint64_t begin, end;	    /* around the ranges that were found since the last release */
	volatile sig_atomic_t lost; /* a page was gone, and all of them now read as zeros */
	struct mapped *next;	    /* of the thread's */
};

/*
 * Sets `*out` to a range of the file, or to NULL if that must be read the usual way: it is not all
 * in the page cache, or a range of another file is in use. Only this thread may read it.
 */
int mapped_find(struct mapped *mapped, const struct file *file, uint64_t offset, uint64_t length,
		const void **out, struct ckptfs_error *err);
/* Ends the use of those ranges. -ESTALE if the file changed, so nothing is trusted before this. */
int mapped_release(struct mapped *mapped, struct ckptfs_error *err);
/* On the thread that mapped it. */
void mapped_close(struct mapped *mapped);
