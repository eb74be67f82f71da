/* Many allocations that are freed together. Zero is an empty arena. Not thread-safe. */
#pragma once

#include <stddef.h>

struct arena {
	struct arena_block *blocks;
	char *next;
	size_t room;
	size_t total; /* bytes taken from malloc */
};

/* Zeroed and aligned to 8 bytes. These return NULL when out of memory. */
void *arena_alloc(struct arena *arena, size_t size);
/* A copy with a NUL after it. */
void *arena_copy(struct arena *arena, const void *data, size_t size);
void arena_free(struct arena *arena);
