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

#define HIGH_BITS 0xaaaaaaaaaaaaaaaaU /* of 32 kinds: set in those whose difference is stored */

/* A section is aligned only to 4 bytes. */
SIMD_INLINE uint64_t bits_at(const void *bytes)
{
	uint64_t bits;

	memcpy(&bits, bytes, sizeof(bits));
	return bits;
}

/* 64 of a section's first `count` bits, from a multiple of 64 on, and zeros after those. */
SIMD_INLINE uint64_t first_bits(const uint8_t *section, uint32_t at, uint32_t count)
{
	return bits_at(section + at / 8) & (count - at < 64 ? (1ULL << (count - at)) - 1 : ~0ULL);
}

/* A read of 8 bytes stays in the frame, since at least 4 follow the marks and the kinds. */
SIMD_INLINE bool counts_match(const uint8_t *changes, const struct changes_layout *layout)
{
	const struct changes_head *head = (const struct changes_head *)changes;
	uint32_t marks = 0, stored = 0, wide = 0;

	for (uint32_t at = 0; at < 32 * layout->mark_words; at += 64)
		marks += (uint32_t)__builtin_popcountll(
			first_bits(changes + sizeof(*head), at, 32 * layout->mark_words));
	for (uint32_t at = 0; at < 2U * head->count; at += 64) {
		uint64_t kinds = first_bits(changes + layout->kinds, at, 2U * head->count);

		stored += (uint32_t)__builtin_popcountll(kinds & HIGH_BITS);
		wide += (uint32_t)__builtin_popcountll(kinds & HIGH_BITS & kinds << 1);
	}
	return marks == head->count && wide == head->wide && stored - wide == head->narrow;
}

SIMD_INLINE void check_loop(const uint8_t *changes, uint32_t length, bool *is_sound)
{
	const struct changes_head *head = (const struct changes_head *)changes;
	struct changes_layout layout;

	*is_sound = false;
	if (length < sizeof(*head) || length > CHANGES_MAX ||
	    (head->width != 1 && head->width != 2 && head->width != 4) ||
	    head->low_bits > CHANGES_MAX_LOW_BITS)
		return;
	layout = changes_layout_of(head);
	*is_sound = layout.length == length && counts_match(changes, &layout);
}

/* The head's check is included, since one SSE instruction after a checksum's AVX costs 50 ns. */
SIMD_FUNCTION(check, (const uint8_t *changes, uint32_t length, bool *is_sound),
	      (changes, length, is_sound))

bool changes_are_sound(const uint8_t *changes, uint32_t length)
{
	bool is_sound;

	check(changes, length, &is_sound);
	return is_sound;
}

typedef uint16_t eight16 __attribute__((vector_size(16)));

/* For each mark in a byte, the zeros before it. */
static eight16 zeros_before[256];

__attribute__((constructor)) static void count_zeros(void)
{
	for (uint32_t byte = 0; byte < COUNT_OF(zeros_before); byte++)
		for (uint32_t marks = byte, at = 0; marks; marks &= marks - 1, at++)
			zeros_before[byte][at] = (uint16_t)(lowest_one(marks) - at);
}

/* Writes each change's group, the number of zeros before its mark. It needs 8 spare places. */
SIMD_INLINE void find_groups(const uint8_t *changes, uint32_t words, uint16_t *groups)
{
	for (uint32_t word = 0, at = 0; word < words; word++) {
		uint32_t marks = changes_marks(changes, word);

#pragma GCC unroll 4
		for (uint32_t byte = 0; byte < 4; byte++, marks >>= 8) {
			eight16 found =
				zeros_before[marks & 0xff] + (uint16_t)(32 * word + 8 * byte - at);

			memcpy(groups + at, &found, sizeof(found));
			at += count_ones(marks & 0xff);
		}
	}
}

/* Turns groups into positions, four at a time. The kinds and padding, 8 bytes, follow `lows`. */
SIMD_INLINE void add_lows(const uint8_t *lows, uint32_t low_bits, uint32_t count, uint32_t width,
			  uint16_t *groups)
{
	const uint64_t pair = (1U << 2 * low_bits) - 1, two = ((1U << low_bits) - 1) * 0x100000001U;
	const uint64_t kept =
		((1U << (changes_position_bits(width) - low_bits)) - 1) * 0x1000100010001U;

	for (uint32_t at = 0; at < count; at += 4) {
		uint64_t four = bits_at(lows + at * low_bits / 8) >> at * low_bits % 8;

		four = (four & pair) | (four >> 2 * low_bits & pair) << 32;
		four = (four & two) | (four >> low_bits & two) << 16;
		four |= (bits_at(groups + at) & kept) << low_bits;
		memcpy(groups + at, &four, sizeof(four));
	}
}

/*
 * As changes_apply_word() for all words, but no branch depends on a mark or on a single kind, which
 * a processor would guess wrong for every fifth change.
 */
SIMD_INLINE uint32_t apply_as(uint32_t width, const uint8_t *restrict changes,
			      uint8_t *restrict values)
{
	static const int32_t steps[] = { [CHANGE_UP] = 1, [CHANGE_DOWN] = -1, [CHANGE_WIDE] = 0 };
	const struct changes_head head = *(const struct changes_head *)changes;
	const struct changes_layout layout = changes_layout_of(&head);
	const uint8_t *narrow = changes + layout.narrow, *wide = changes + layout.wide;
	uint16_t positions[UINT16_MAX + 8];

	find_groups(changes, layout.mark_words, positions);
	add_lows(changes + layout.lows, head.low_bits, head.count, width, positions);
	for (uint32_t first = 0; first < head.count; first += 32) {
		uint64_t kinds = first_bits(changes + layout.kinds, 2 * first, 2U * head.count);
		uint64_t left = kinds;

#pragma GCC unroll 4
		for (uint32_t at = first; at < MIN(first + 32, head.count); at++, left >>= 2)
			changes_add(values, positions[at], width, (uint32_t)steps[left & 3]);
		for (uint64_t stored = kinds & HIGH_BITS; stored; stored &= stored - 1) {
			uint32_t at = (uint32_t)__builtin_ctzll(stored) / 2;
			bool is_wide = kinds >> 2 * at & 1;
			uint32_t size = is_wide ? width : changes_narrow_size(width), bits;

			memcpy(&bits, is_wide ? wide : narrow, sizeof(bits));
			wide += is_wide ? size : 0;
			narrow += is_wide ? 0 : size;
			changes_add(
				values, positions[first + at], width,
				(uint32_t)((int32_t)(bits << (32 - 8 * size)) >> (32 - 8 * size)));
		}
	}
	return layout.length;
}

SIMD_INLINE void apply_loop(const uint8_t *changes, uint32_t length, uint8_t *values)
{
	for (uint32_t at = 0; at < length;) {
		uint32_t width = ((const struct changes_head *)(changes + at))->width;

		at += width == 1 ? apply_as(1, changes + at, values) :
		      width == 2 ? apply_as(2, changes + at, values) :
				   apply_as(4, changes + at, values);
	}
}

SIMD_FUNCTION(apply, (const uint8_t *changes, uint32_t length, uint8_t *values),
	      (changes, length, values))

void changes_apply(const uint8_t *changes, uint32_t length, uint8_t *values)
{
	apply(changes, length, values);
}
