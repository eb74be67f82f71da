/*
 * One thread's way to storage: an open file, a ring, and the choice between the page cache and
 * O_DIRECT.
 */
#pragma once

#include <sys/uio.h>

#include "catalog/catalog.h"
#include "engine/engine.h"
#include "engine/gate.h"
#include "engine/residency.h"
#include "engine/ring.h"

struct reader {
	struct fetcher fetcher;
	struct engine *engine;
	struct tally *tally;
	bool in_mount; /* the daemon caches and counts; reading its files is a plain pread */
	bool fits;     /* the checkpoint could lie in the page cache */
	/* Whoever took it may set these two. */
	struct gate *gate; /* that its reads from storage pass through */
	bool sweeps; /* fills the page cache in huge pages: faster, but overshoots by several MiB */
	struct ring ring;
	ARRAY(struct span) queue; /* cold reads not yet made */
	/* The open file. */
	const struct file *file;
	int fd;
	struct residency residency;
	uint64_t cached_begin, cached_end; /* the range that the fetcher last found resident */
	bool direct;			   /* cold reads use O_DIRECT */
	bool fd_direct;			   /* the descriptor has it now */
	struct cufile *cufile;
	bool cufile_tried;
	SLIST_ENTRY(reader) link;
};

/* Makes `file` the one that the calls below use. */
int reader_open(struct reader *reader, const struct file *file, struct ckptfs_error *err);
void reader_close(struct reader *reader);
/* Those of `pages`, counted from `base` in the file, that must come from storage. */
struct pages reader_cold_pages(struct reader *reader, uint64_t base, const struct pages *pages);

/*
 * Reads `pages` from `base` on into a slot, of which `cold` are known to need storage. Adds to
 * `pages` the gaps that were cheaper to read than to skip, but never touches `valid` ones.
 */
int reader_fill(struct reader *reader, uint64_t base, uint8_t *slot, struct pages *pages,
		const struct pages *cold, const struct pages *valid, struct ckptfs_error *err);
/* Reads any range through the page cache, straight into `parts`, which it uses up. */
int reader_scatter(struct reader *reader, uint64_t offset, struct iovec *parts, int count,
		   bool cold, struct ckptfs_error *err);
/* Reads a range into device memory through libcufile. 1 if it did, 0 if the usual way must. */
int reader_to_gpu(struct reader *reader, uint64_t offset, struct gpu *gpu, uint64_t address,
		  uint64_t length, struct ckptfs_error *err);
/* For spans of the open file, in any order. NULL when out of memory. */
struct fetcher *reader_fetcher(struct reader *reader);
/* -ESTALE if the file changed. No byte that was read may be trusted before this. */
int reader_check(struct reader *reader, struct ckptfs_error *err);
