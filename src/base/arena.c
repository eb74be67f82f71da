#include "base/arena.h"

#include "base/util.h"

struct arena_block {
	struct arena_block *next;
	uint64_t data[];
};

void *arena_alloc(struct arena *arena, size_t size)
{
	if (size > SIZE_MAX / 2)
		return NULL;
	size = round_up(MAX(size, 1), sizeof(uint64_t));
	if (size > arena->room) {
		size_t usual = MIN(MAX(arena->total, 4 * KIB), MIB);
		bool alone = size > usual / 4;
		size_t room = alone ? size : usual;
		struct arena_block *block = calloc(1, sizeof(*block) + room);

		if (!block)
			return NULL;
		block->next = arena->blocks;
		arena->blocks = block;
		arena->total += room;
		if (alone)
			return block->data;
		arena->next = (char *)block->data;
		arena->room = room;
	}
	arena->next += size;
	arena->room -= size;
	return arena->next - size;
}

void *arena_copy(struct arena *arena, const void *data, size_t size)
{
	void *copy = arena_alloc(arena, size + 1);

	return copy && size ? memcpy(copy, data, size) : copy;
}

void arena_free(struct arena *arena)
{
	for (struct arena_block *block = arena->blocks, *next; block; block = next) {
		next = block->next;
		free(block);
	}
	*arena = (struct arena){ 0 };
}
