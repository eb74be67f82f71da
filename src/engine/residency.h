/*
 * Which pages of an open file the page cache holds, by mincore: unlike cachestat it sees through
 * overlayfs, and unlike RWF_NOWAIT it starts no read.
 */
#pragma once

#include "plan/pages.h"

struct residency {
	uint8_t *map; /* never touched; NULL if residency cannot be told */
	uint64_t map_size, file_size;
};

void residency_open(struct residency *residency, int fd, uint64_t file_size);
void residency_close(struct residency *residency);
/* Removes from `pages`, counted from `base` in the file, those known to be resident. */
void residency_remove(const struct residency *residency, uint64_t base, struct pages *pages);
