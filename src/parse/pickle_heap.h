/* Makes the objects of a pickle. Each function gives 0 on failure, and `fault` says why. */
#pragma once

#include "parse/pickle_objects.h"

#define PICKLE_REF_NONE 2
#define PICKLE_REF_FALSE 4
#define PICKLE_REF_TRUE 6
#define PICKLE_REF_EMPTY_TUPLE 8

struct pickle_heap {
	struct pickle *pickle;
	size_t used, capacity; /* in words */
	size_t limit;
	int fault; /* ENOMEM, or EFBIG past the limit */
};

bool heap_init(struct pickle_heap *heap, struct pickle *pickle, uint64_t pickle_size);
bool heap_grow(struct pickle_heap *heap, size_t words);

/* An object with `words` words after its header, for the caller to fill. */
static inline pickle_ref heap_new(struct pickle_heap *heap, enum pickle_type type, size_t count,
				  size_t words)
{
	size_t at = heap->used;

	if (count >> (32 - PICKLE_COUNT_SHIFT))
		words = SIZE_MAX / 2;
	if (words >= heap->capacity - at && !heap_grow(heap, words + 1))
		return 0;
	heap->used += words + 1;
	heap->pickle->heap[at] = (uint32_t)count << PICKLE_COUNT_SHIFT | type;
	return (pickle_ref)at * 2;
}

/* Valid until the next object is made. */
static inline uint32_t *heap_body(const struct pickle_heap *heap, pickle_ref ref)
{
	return heap->pickle->heap + ref / 2 + 1;
}

/* An object whose body is a copy of `size` bytes from outside the heap. */
static inline pickle_ref heap_copy(struct pickle_heap *heap, enum pickle_type type, size_t count,
				   const void *body, size_t size)
{
	pickle_ref ref = heap_new(heap, type, count, size / sizeof(uint32_t));

	if (ref)
		memcpy(heap_body(heap, ref), body, size);
	return ref;
}

static inline pickle_ref heap_int(struct pickle_heap *heap, int64_t value)
{
	if (value >= INT32_MIN / 2 && value <= INT32_MAX / 2)
		return (uint32_t)value << 1 | 1;
	return heap_copy(heap, PICKLE_INT, 0, &value, sizeof(value));
}

/* An empty list, set or dict. */
static inline pickle_ref heap_container(struct pickle_heap *heap, enum pickle_type type)
{
	return heap_copy(heap, type, 0, (uint32_t[2]){ 0 }, 2 * sizeof(uint32_t));
}

/* Room for `len` bytes, with the NUL after them in place. */
pickle_ref heap_text(struct pickle_heap *heap, enum pickle_type type, size_t len);
/* Appends references from outside the heap to a list, set or dict. */
pickle_ref heap_append(struct pickle_heap *heap, pickle_ref container, const pickle_ref *items,
		       size_t count);
/* From two strings. */
pickle_ref heap_global(struct pickle_heap *heap, pickle_ref module, pickle_ref name);
/* What calling something gives: plain data for the few classes that are such, else an object. */
pickle_ref heap_call(struct pickle_heap *heap, pickle_ref callable, pickle_ref args,
		     uint8_t opcode);
