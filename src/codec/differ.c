#include "codec/differ.h"

#include "base/simd.h"

_Static_assert(sizeof(struct changes_head) == FRAME_ALIGN, "the stored form");

uint32_t changes_width_of(enum ckptfs_dtype dtype)
{
	uint32_t word = dtypes[dtype].cell_size / (dtypes[dtype].kind == DTYPE_COMPLEX ? 2 : 1);

	return word % 2 ? 1 : MIN(word, 4);
}

/* ---- Encoding ---- */

SIMD_INLINE uint32_t value_at(const uint8_t *values, size_t i, uint32_t width)
{
	return width == 1 ? values[i] :
	       width == 2 ? ((const word16 *)values)[i] :
			    ((const word32 *)values)[i];
}

/* With its sign extended. */
SIMD_INLINE int32_t difference_at(const uint8_t *before, const uint8_t *after, size_t i,
				  uint32_t width)
{
	uint32_t difference = value_at(after, i, width) - value_at(before, i, width);

	return width == 1 ? (int8_t)difference :
	       width == 2 ? (int16_t)difference :
			    (int32_t)difference;
}

SIMD_INLINE enum change_kind kind_of(int32_t difference, uint32_t width)
{
	bool is_narrow = difference == (width == 4 ? (int16_t)difference : (int8_t)difference);

	if (difference == 1 || difference == -1)
		return (uint32_t)difference >> 31;
	return is_narrow ? CHANGE_NARROW : CHANGE_WIDE;
}

/* Sets a bit for each value that differs, and counts those. */
SIMD_INLINE uint32_t compare(uint32_t width, const uint8_t *restrict before,
			     const uint8_t *restrict after, size_t groups, uint64_t *restrict bits)
{
	uint32_t count = 0;

	for (size_t group = 0; group < groups; group++) {
		_Alignas(SIMD_GROUP) uint8_t flags[SIMD_GROUP];
		uint64_t set = 0;

		for (size_t i = 0; i < SIMD_GROUP; i++)
			flags[i] = value_at(before, group * SIMD_GROUP + i, width) !=
				   value_at(after, group * SIMD_GROUP + i, width);
			/* The product gathers a bit from each of eight bytes. */
#pragma GCC unroll 8
		for (size_t i = 0; i < SIMD_GROUP / 8; i++)
			set |= ((const word64 *)flags)[i] * 0x0102040810204080U >> 56 << 8 * i;
		bits[group] = set;
		count += (uint32_t)__builtin_popcountll(set);
	}
	return count;
}

/* The section is zero, and has a word to spare. */
SIMD_INLINE void put_bits(uint8_t *section, uint32_t at, uint32_t bits)
{
	word32 *words = (word32 *)section + at / 32;
	uint64_t shifted = (uint64_t)bits << at % 32;

	words[0] |= (uint32_t)shifted;
	words[1] |= (uint32_t)(shifted >> 32);
}

SIMD_INLINE void put_changes(uint32_t width, const uint8_t *before, const uint8_t *after,
			     const uint16_t *positions, uint8_t *changes)
{
	const struct changes_head head = *(const struct changes_head *)changes;
	const struct changes_layout layout = changes_layout_of(&head);
	uint8_t *narrow = changes + layout.narrow, *wide = changes + layout.wide;

	for (uint32_t at = 0; at < head.count; at++) {
		/* NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): the head counts them */
		uint32_t position = positions[at], mark = (position >> head.low_bits) + at;
		int32_t difference = difference_at(before, after, position, width);
		enum change_kind kind = kind_of(difference, width);

		changes[sizeof(head) + mark / 8] |= 1U << mark % 8;
		put_bits(changes + layout.lows, at * head.low_bits,
			 position & ((1U << head.low_bits) - 1));
		changes[layout.kinds + at / 4] |= kind << at % 4 * 2;
		if (kind == CHANGE_NARROW)
			narrow = mempcpy(narrow, &difference, changes_narrow_size(width));
		else if (kind == CHANGE_WIDE)
			wide = mempcpy(wide, &difference, width);
	}
}

SIMD_INLINE uint32_t encode_as(uint32_t width, const uint8_t *before, const uint8_t *after,
			       uint32_t size, uint8_t *changes, uint32_t *count)
{
	struct changes_head head = { .width = (uint8_t)width };
	size_t groups = size / width / SIMD_GROUP;
	uint64_t bits[FRAME_SIZE / SIMD_GROUP];
	uint16_t positions[FRAME_SIZE];
	uint32_t length;

	*count = compare(width, before, after, groups, bits);
	if (*count > UINT16_MAX)
		return 0;
	for (size_t group = 0; group < groups; group++) {
		for (uint64_t set = bits[group]; set; set &= set - 1) {
			size_t position = group * SIMD_GROUP + (size_t)__builtin_ctzll(set);
			enum change_kind kind =
				kind_of(difference_at(before, after, position, width), width);

			positions[head.count++] = (uint16_t)position;
			head.narrow += kind == CHANGE_NARROW;
			head.wide += kind == CHANGE_WIDE;
		}
		/* Optimizer state is given up early. */
		if (head.wide * width + head.narrow * changes_narrow_size(width) > CHANGES_MAX)
			return 0;
	}
	while (head.low_bits < CHANGES_MAX_LOW_BITS && *count &&
	       *count << (head.low_bits + 1) <= FRAME_SIZE / width)
		head.low_bits++;
	length = changes_layout_of(&head).length;
	if (length > CHANGES_MAX)
		return 0;
	memset(changes, 0, length);
	memcpy(changes, &head, sizeof(head));
	put_changes(width, before, after, positions, changes);
	return length;
}

SIMD_INLINE void encode_loop(uint32_t width, const uint8_t *before, const uint8_t *after,
			     uint32_t size, uint8_t *changes, uint32_t *count, uint32_t *length)
{
	*length = width == 1 ? encode_as(1, before, after, size, changes, count) :
		  width == 2 ? encode_as(2, before, after, size, changes, count) :
			       encode_as(4, before, after, size, changes, count);
}

SIMD_FUNCTION(encode,
	      (uint32_t width, const uint8_t *before, const uint8_t *after, uint32_t size,
	       uint8_t *changes, uint32_t *count, uint32_t *length),
	      (width, before, after, size, changes, count, length))

uint32_t changes_encode(uint32_t width, const uint8_t *before, const uint8_t *after, uint32_t size,
			uint8_t *changes, uint32_t *count)
{
	uint32_t length;

	encode(width, before, after, size, changes, count, &length);
	return length;
}

/* ---- Decoding ---- */

SIMD_INLINE void tally_loop(const uint8_t *changes, const struct changes_layout *layout,
			    uint32_t *marks, struct changes_place *end)
{
	struct changes_place place = { 0 };
	uint32_t count = 0;

	for (uint32_t word = 0; word < layout->mark_words; word++)
		count += count_ones(changes_marks(changes, word));
	changes_skip(changes, layout, &place, ((const struct changes_head *)changes)->count);
	*marks = count;
	*end = place;
}

SIMD_FUNCTION(tally,
	      (const uint8_t *changes, const struct changes_layout *layout, uint32_t *marks,
	       struct changes_place *end),
	      (changes, layout, marks, end))

bool changes_are_sound(const uint8_t *changes, uint32_t length)
{
	const struct changes_head *head = (const struct changes_head *)changes;
	struct changes_layout layout;
	struct changes_place end;
	uint32_t marks;

	if (length < sizeof(*head) || length > CHANGES_MAX ||
	    (head->width != 1 && head->width != 2 && head->width != 4) ||
	    head->low_bits > CHANGES_MAX_LOW_BITS)
		return false;
	layout = changes_layout_of(head);
	if (layout.length != length)
		return false;
	tally(changes, &layout, &marks, &end);
	return marks == head->count && end.narrow == head->narrow && end.wide == head->wide;
}

SIMD_INLINE uint32_t apply_as(uint32_t width, const uint8_t *restrict changes,
			      uint8_t *restrict values)
{
	const struct changes_layout layout =
		changes_layout_of((const struct changes_head *)changes);
	struct changes_place place = { 0 };

	for (uint32_t word = 0; word < layout.mark_words; word++)
		changes_apply_word(changes, &layout, word, changes_marks(changes, word), &place,
				   width, values);
	return layout.length;
}

void changes_apply(const uint8_t *changes, uint32_t length, uint8_t *values)
{
	for (uint32_t at = 0; at < length;) {
		uint32_t width = ((const struct changes_head *)(changes + at))->width;

		at += width == 1 ? apply_as(1, changes + at, values) :
		      width == 2 ? apply_as(2, changes + at, values) :
				   apply_as(4, changes + at, values);
	}
}
