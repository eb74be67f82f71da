/*
 * The changes that turn a frame of a base into a frame of a delta, as docs/pack-format.md specifies
 * them. The host and the kernels both compile this file.
 *
 * A change adds a difference to one value, so the changes of a whole chain can be applied in any
 * order. Their positions are in Elias-Fano code: the low bits as they are, and the rest as a *mark*
 * in a row of bits. Counting the marks and kinds before a word of marks finds all that its changes
 * need, so all words can be applied at once.
 */
#pragma once

#include "codec/frame.h"

#define CHANGES_MAX 28672U /* a frame's length, which a kernel holds beside the values */
#define CHANGES_MAX_LOW_BITS 14U

enum change_kind { CHANGE_UP, CHANGE_DOWN, CHANGE_NARROW, CHANGE_WIDE };

struct __attribute__((may_alias)) changes_head {
	uint64_t before; /* the checksum of the base's bytes */
	uint16_t count, narrow, wide;
	uint8_t width, low_bits;
};

/* Where the sections begin. That of the marks follows the head. */
struct changes_layout {
	uint32_t mark_words;
	uint32_t lows, kinds, wide, narrow;
	uint32_t length;
};

/* How many changes, and how many narrow and wide ones, come before a word of marks. */
struct changes_place {
	uint32_t at, narrow, wide;
};

PORTABLE uint32_t changes_words(uint32_t bits)
{
	return (bits + 31) / 32;
}

PORTABLE uint32_t changes_narrow_size(uint32_t width)
{
	return width == 4 ? 2 : 1;
}

/* A frame has 2 to this power of values. */
PORTABLE uint32_t changes_position_bits(uint32_t width)
{
	return 16 - width / 2;
}

/* The padding at the end lets a decoder read a word beyond the last kind. */
PORTABLE struct changes_layout changes_layout_of(const struct changes_head *head)
{
	uint32_t count = head->count;
	uint32_t groups = 1U << (changes_position_bits(head->width) - head->low_bits);
	struct changes_layout layout;

	layout.mark_words = count ? changes_words(count + groups) : 0;
	layout.lows = sizeof(*head) + 4 * layout.mark_words;
	layout.kinds = layout.lows + 4 * changes_words(count * head->low_bits);
	layout.wide = layout.kinds + 4 * changes_words(2 * count);
	layout.narrow = layout.wide + head->wide * head->width;
	layout.length = rank_pad(layout.narrow + head->narrow * changes_narrow_size(head->width) +
				 (count ? 4 : 0));
	return layout;
}

/* Adds two words of values of `width` bytes, with no carry from one value to the next. */
PORTABLE uint32_t changes_sum(uint32_t a, uint32_t b, uint32_t width)
{
	uint32_t tops = width == 1 ? 0x80808080U : width == 2 ? 0x80008000U : 0x80000000U;

	return ((a & ~tops) + (b & ~tops)) ^ ((a ^ b) & tops);
}

/* ---- Applying changes that changes_are_sound() has passed ---- */

PORTABLE uint32_t changes_marks(const uint8_t *changes, uint32_t word)
{
	return ((const word32 *)(changes + sizeof(struct changes_head)))[word];
}

/* Moves `place` past so many changes. */
PORTABLE void changes_skip(const uint8_t *changes, const struct changes_layout *layout,
			   struct changes_place *place, uint32_t count)
{
	for (uint32_t done = 0; done < count; done += 16) {
		uint32_t kinds = section_bits(changes + layout->kinds, 2 * (place->at + done));
		uint32_t stored = kinds >> 1 & 0x55555555U;

		if (count - done < 16)
			stored &= (1U << 2 * (count - done)) - 1;
		place->narrow += count_ones(stored & ~kinds);
		place->wide += count_ones(stored & kinds);
	}
	place->at += count;
}

/* On a GPU, other threads may be adding to the same word. */
PORTABLE void changes_add(uint8_t *values, uint32_t position, uint32_t width, uint32_t difference)
{
#ifdef __CUDACC__
	word32 *word = (word32 *)values + position * width / 4;
	uint32_t term = (difference & 0xffffffffU >> (32 - 8 * width)) << position * width % 4 * 8;

	for (uint32_t seen = 0, old;
	     (old = atomicCAS(word, seen, changes_sum(seen, term, width))) != seen;)
		seen = old;
#else
	if (width == 1)
		values[position] += (uint8_t)difference;
	else if (width == 2)
		((word16 *)values)[position] += (uint16_t)difference;
	else
		((word32 *)values)[position] += difference;
#endif
}

/* Applies a run of one word's marks to FRAME_SIZE bytes, and moves `place` past them. */
PORTABLE void changes_apply_word(const uint8_t *changes, const struct changes_layout *layout,
				 uint32_t word, uint32_t marks, struct changes_place *place,
				 uint32_t width, uint8_t *values)
{
	const uint32_t low_bits = ((const struct changes_head *)changes)->low_bits;
	const uint8_t *narrow = changes + layout->narrow;

	for (; marks; marks &= marks - 1) {
		uint32_t at = place->at++, group = 32 * word + lowest_one(marks) - at;
		uint32_t low = section_bits(changes + layout->lows, at * low_bits);
		uint32_t position = group << low_bits | (low & ((1U << low_bits) - 1));
		uint32_t kind = changes[layout->kinds + at / 4] >> at % 4 * 2 & 3;
		uint32_t difference = 1 - 2 * kind;

		if (kind == CHANGE_WIDE)
			difference = rank_item((const word32 *)(changes + layout->wide),
					       place->wide++, width);
		else if (kind == CHANGE_NARROW && width == 4)
			difference = (uint32_t)(int16_t)((const word16 *)narrow)[place->narrow++];
		else if (kind == CHANGE_NARROW)
			difference = (narrow[place->narrow++] ^ 0x80U) - 0x80;
		changes_add(values, position & ((1U << changes_position_bits(width)) - 1), width,
			    difference);
	}
}
