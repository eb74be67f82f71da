/* Frames of changes. Any bytes are tried as one, then mended into a sound one, then encoded. */
#include "../gpu/double/kernels.h"
#include "base/util.h"
#include "codec/differ.h"
#include "fuzz.h"

static _Alignas(FRAME_ALIGN) uint8_t filled[8 * FRAME_SIZE], coded[CHANGES_MAX];
static _Alignas(FRAME_ALIGN) uint8_t after[FRAME_SIZE], other[FRAME_SIZE];
static const uint8_t *const before = filled + sizeof(filled) - FRAME_SIZE;

/* In a buffer of the exact size, so that the sanitizer sees one byte too many. */
static bool apply_if_sound(const uint8_t *bytes, size_t length, uint8_t values[FRAME_SIZE])
{
	AUTO_FREE uint8_t *changes = memcpy(malloc(length + !length), bytes, length);
	AUTO_FREE uint8_t *alike = memcpy(malloc(FRAME_SIZE), before, FRAME_SIZE);

	memcpy(values, before, FRAME_SIZE);
	if (!changes_are_sound(changes, length))
		return false;
	changes_apply(changes, length, values);
	apply_as_kernel(changes, length, alike);
	if (memcmp(values, alike, FRAME_SIZE) != 0)
		abort();
	return true;
}

/* Keeps the first marks that the count allows, and adds any that are lacking at the very end. */
static uint32_t mend(struct changes_head *head)
{
	word32 *marks = (word32 *)(head + 1);
	struct changes_place end = { 0 };
	struct changes_layout layout;
	uint32_t left;

	head->width = 1 << head->width % 3;
	head->low_bits %= CHANGES_MAX_LOW_BITS + 1;
	head->count >>= head->before % 16;
	layout = changes_layout_of(head);
	left = head->count;
	for (uint32_t word = 0; word < layout.mark_words; left -= count_ones(marks[word++]))
		while ((uint32_t)count_ones(marks[word]) > left)
			marks[word] &= marks[word] - 1;
	for (uint32_t bit = 32 * layout.mark_words; left && bit--;) {
		left -= !(marks[bit / 32] >> bit % 32 & 1);
		marks[bit / 32] |= 1U << bit % 32;
	}
	changes_skip(filled, &layout, &end, head->count);
	head->narrow = (uint16_t)end.narrow;
	head->wide = (uint16_t)end.wide;
	return changes_layout_of(head).length;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct changes_head *head = (struct changes_head *)filled;
	uint32_t length, count;

	if (!size || size > FRAME_SIZE)
		return 0;
	memcpy(filled, data, size);
	for (size_t at = size; at < sizeof(filled); at *= 2)
		memcpy(filled + at, filled, MIN(at, sizeof(filled) - at));
	apply_if_sound(filled, size, after);
	length = mend(head);
	if (apply_if_sound(filled, length, after) != (length <= CHANGES_MAX))
		abort();
	length = changes_encode(head->width, before, after, FRAME_SIZE, coded, &count);
	if (length &&
	    (!apply_if_sound(coded, length, other) || memcmp(after, other, FRAME_SIZE) != 0))
		abort();
	return 0;
}
