/*
 * One thread's way to files, wherever they lie: the file that it has open, and what its back end
 * keeps between reads. Zero is one that reads plainly and counts nothing.
 */
#pragma once

#include <sys/queue.h>
#include <sys/uio.h>

#include "base/options.h"
#include "store/file.h"
#include "store/residency.h"
#include "store/ring.h"
#include "store/source.h"

#define IO_SCRATCH_SIZE (4 * MIB + 512 * KIB)

/* Where bytes came from and how they travelled. */
struct tally {
	_Atomic uint64_t disk, page_cache, cache; /* bytes read, by where they were found */
	_Atomic uint64_t delivered, uploaded;	  /* bytes written: anywhere, and to GPUs */
	_Atomic unsigned paths;			  /* a set of enum path */
};

enum path {
	PATH_URING = 1,
	PATH_PREAD = 2,
	PATH_DIRECT = 4,
	PATH_BUFFERED = 8,
	PATH_UNPINNED = 16,
	PATH_CUFILE = 32,
	PATH_GDS = 64, /* libcufile could not have fallen back to a copy */
	PATH_NETWORK = 128,
	PATH_GPU_DECODED = 256,
	PATH_NO_KERNEL = 512, /* a GPU could have decoded, had its kernels loaded */
};

/* How the engine wants to read. */
struct io_policy {
	const struct engine_settings *settings; /* with the defaults filled in */
	struct tally *tally;
	struct gate *gate; /* that its reads from a disk pass through */
	bool has_cache;	   /* the next load finds the engine's cache, not only the page cache */
	bool fits;	   /* the checkpoint could lie in the page cache */
	bool sweeps; /* fills the page cache in huge pages: faster, but overshoots by several MiB */
};

struct gpu;

struct io {
	struct io_policy policy;
	const struct file *file; /* the open one */
	bool direct;		 /* what it reads cold stays out of the page cache */
	/* private */
	const struct backend *backend; /* the file's, which may be gone by the time of io_close() */
	bool unchecked;		       /* io_read() has read since the last io_check() */
	uint8_t *scratch;
	ARRAY(struct span) queue; /* cold reads not yet made */
	struct residency residency;
	uint64_t cached_begin, cached_end; /* the range that io_is_cached() last confirmed */
	uint64_t peeked_end, peek_ahead;   /* of a parser that reads from front to back */
	struct ring ring;
	int fd;
	bool fd_direct; /* the descriptor has O_DIRECT now */
	struct cufile *cufile;
	bool cufile_tried;
	SLIST_ENTRY(io) link;
};

/* Makes `file` the one that the calls below use. Checks the one before, if io_read() used it. */
int io_open(struct io *io, const struct file *file, struct ckptfs_error *err);
/* -ESTALE if the open file changed. No byte that was read may be trusted before this. */
int io_check(struct io *io, struct ckptfs_error *err);
void io_close(struct io *io);
void io_free(struct io *io);

/*
 * Fills spans of the open file, all at once where it can. They are aligned to IO_ALIGN in offset,
 * length and address, and may run past the end of the file.
 */
int io_read(struct io *io, const struct span *spans, size_t count, struct ckptfs_error *err);
/* IO_SCRATCH_SIZE bytes for a decoder's use, aligned to IO_ALIGN. NULL when out of memory. */
uint8_t *io_scratch(struct io *io);

/* Whether the page cache holds all of an aligned range, so that small reads are cheap. */
bool io_is_cached(struct io *io, uint64_t offset, uint64_t length);
/* Those of `pages`, counted from `base` in the file, that must come from storage. */
struct pages io_cold_pages(struct io *io, uint64_t base, const struct pages *pages);
/*
 * Reads `pages` from `base` on into a slot, of which `cold` are known to need storage. Adds to
 * `pages` the gaps that were cheaper to read than to skip, but never touches `valid` ones.
 */
int io_fill(struct io *io, uint64_t base, uint8_t *slot, struct pages *pages,
	    const struct pages *cold, const struct pages *valid, struct ckptfs_error *err);

/* Reads a range straight into `parts`, which it uses up. Not for cold ones if `direct`. */
int io_scatter(struct io *io, uint64_t offset, struct iovec *parts, int count, bool cold,
	       struct ckptfs_error *err);
/* Reads a range into device memory through libcufile. 1 if it did, 0 if the usual way must. */
int io_read_to_gpu(struct io *io, uint64_t offset, struct gpu *gpu, uint64_t address,
		   uint64_t length, struct ckptfs_error *err);

/* A file for a parser. It is opened in `io` when it is read, so several may share one. */
struct source source_of_file(const struct file *file, struct io *io);

/* For a back end. */
static inline void io_count(struct io *io, unsigned paths, uint64_t disk, uint64_t page_cache)
{
	struct tally *tally = io->policy.tally;

	if (tally) {
		tally->paths |= paths;
		tally->disk += disk;
		tally->page_cache += page_cache;
	}
}

/* How much of a range lies within the open file. */
static inline uint64_t io_bytes_in_file(const struct io *io, uint64_t offset, uint64_t length)
{
	return MIN(length, io->file->id.size - MIN(offset, io->file->id.size));
}
