/*
 * An open file's part of the page cache. cachestat confirms cheaply that all of a range is there.
 * Anything less is asked of mincore, on a mapping that is never touched: it tells which pages, sees
 * through overlayfs, and unlike RWF_NOWAIT starts no read.
 */
#pragma once

#include "store/pages.h"

/* Zero is a closed one, which finds nothing resident. */
struct residency {
	bool open;
	int fd;
	uint64_t file_size;
	bool hidden;  /* it has turned out that the kernel does not tell */
	uint8_t *map; /* once needed, if the file can be mapped */
	uint64_t map_size;
	bool huge_reads; /* the mapping has the advice for them */
};

/* `fd` must stay open meanwhile. */
void residency_open(struct residency *residency, int fd, uint64_t file_size);
void residency_close(struct residency *residency);
/* Removes from `pages`, counted from `base` in the file, those known to be resident. */
void residency_remove(struct residency *residency, uint64_t base, struct pages *pages);
/* Call before reading a cold range through the page cache. If it is long, this brings it in. */
void residency_load_huge(struct residency *residency, uint64_t offset, uint64_t length);
