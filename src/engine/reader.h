/*
 * One thread's way to storage: an open file, a ring, and the choice between the page cache and
 * O_DIRECT. Readers outlive transfers, because rings cost something to set up; open files do not.
 */
#pragma once

#include <sys/uio.h>

#include "catalog/catalog.h"
#include "engine/engine.h"
#include "engine/gate.h"

struct reader;
struct readers;

struct readers *readers_new(void);
void readers_free(struct readers *readers);
/* Frees the readers that are not in use. */
void readers_trim(struct readers *readers);

/* A reader of that catalog's files, which counts what it reads in `tally`. */
int reader_take(struct engine *engine, const struct catalog *catalog, struct tally *tally,
		struct reader **out, struct ckptfs_error *err);
void reader_return(struct reader *reader);
DEFINE_CLEANUP(struct reader, reader_return)

/*
 * Lets it fill the page cache in huge pages. That is faster, but the kernel then reads on for
 * several MiB past the end of each stretch.
 */
void reader_expect_sweep(struct reader *reader);

/* Makes its reads from storage pass through the gate. */
void reader_use_gate(struct reader *reader, struct gate *gate);

/* Makes `file` the one that the calls below use. */
int reader_open(struct reader *reader, const struct file *file, struct ckptfs_error *err);
/* Whether what the page cache lacks is read around it. */
bool reader_is_direct(const struct reader *reader);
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
