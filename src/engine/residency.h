/*
 * An open file's part of the page cache, seen through a mapping that is never touched. Residency
 * comes from mincore: unlike cachestat it sees through overlayfs, and unlike RWF_NOWAIT it starts
 * no read.
 */
#pragma once

#include "plan/pages.h"

struct residency {
	uint8_t *map; /* NULL if the file cannot be mapped */
	uint64_t map_size, file_size;
	bool visible;	 /* residency can be told */
	bool huge_reads; /* the mapping has the advice for them */
};

void residency_open(struct residency *residency, int fd, uint64_t file_size);
void residency_close(struct residency *residency);
/* Removes from `pages`, counted from `base` in the file, those known to be resident. */
void residency_remove(const struct residency *residency, uint64_t base, struct pages *pages);
/* Call before reading a cold range through the page cache. If it is long, this brings it in. */
void residency_load_huge(struct residency *residency, uint64_t offset, uint64_t length);
