/*
 * The rank code for frames of floating-point numbers, as docs/pack-format.md specifies it. The host
 * and the kernels both compile this file.
 *
 * Of a weight, only the exponent is predictable. So each value gives up its *top* byte, which
 * begins with the exponent, and the rest is stored as it is. The exponent's *symbol* is written by
 * its rank among the frame's commonest, in up to four rounds of two bits, where 3 *asks* the next
 * round. Every code has the same length, so counting the asks before a *run* of 64 bytes finds its
 * place in each round, and all runs can be decoded at once.
 */
#pragma once

#include "base/portable.h"

#define FRAME_SIZE 65536U
#define FRAME_GRAIN 4096U /* a frame holds a multiple of this */
#define FRAME_ALIGN 16U	  /* of a coded frame, in place and in length */

#define RANK_ROUNDS 4
#define RANK_SYMBOLS (3 * RANK_ROUNDS)
#define RANK_RUN 64U
#define RANK_RUN_WORDS (RANK_RUN / 4)
#define RANK_STEP 16U /* the codes in a word */

/* How a dtype is coded. A width of 0 means that it is not. */
struct rank_format {
	uint8_t width;	    /* of a value: 1, 2 or 4 bytes */
	uint8_t extra_bits; /* of the top byte, after the symbol */
};

struct __attribute__((may_alias)) rank_head {
	struct rank_format format;
	uint8_t has_low; /* the low halves of 4-byte values are stored, not zero */
	uint8_t reserved;
	uint32_t count; /* of values */
	uint8_t symbols[RANK_SYMBOLS];
	uint16_t asks[RANK_ROUNDS]; /* in each round; those of the last are escapes */
	uint32_t spare;
};

/* Where a frame's sections begin. */
struct rank_layout {
	uint32_t low, middle, extra;
	uint32_t round[RANK_ROUNDS + 1]; /* the last holds the escaped symbols */
	uint32_t length;
};

/* How many codes of each round, and how many escapes, come before a run. */
struct rank_place {
	uint32_t at[RANK_ROUNDS + 1];
};

PORTABLE uint32_t rank_pad(uint32_t bytes)
{
	return (bytes + FRAME_ALIGN - 1) & ~(FRAME_ALIGN - 1);
}

/* The padding at the end lets a decoder read whole words beyond the last code. */
PORTABLE struct rank_layout rank_layout_of(const struct rank_head *head)
{
	struct rank_layout layout;

	layout.low = sizeof(*head);
	layout.middle = layout.low + (head->has_low ? 2 * head->count : 0);
	layout.extra = layout.middle + (head->format.width > 1 ? head->count : 0);
	layout.round[0] = layout.extra + head->format.extra_bits * (head->count / 8);
	layout.round[1] = layout.round[0] + head->count / 4;
	PORTABLE_UNROLL
	for (int r = 1; r < RANK_ROUNDS; r++)
		layout.round[r + 1] = layout.round[r] + rank_pad((head->asks[r - 1] + 3U) / 4);
	layout.length =
		layout.round[RANK_ROUNDS] + rank_pad(head->asks[RANK_ROUNDS - 1]) + FRAME_ALIGN;
	return layout;
}

/* Decoding is not free, so a frame is coded only if that saves a sixteenth. */
PORTABLE bool rank_is_worthwhile(uint32_t length, uint32_t size)
{
	return length <= size - size / 16;
}

/* ---- One value ---- */

PORTABLE uint32_t rank_top(uint32_t value, uint32_t width)
{
	return (width == 1 ? value << 1 | value >> 7 : value >> (8 * width - 9)) & 0xff;
}

/* The sign, and the seven bits after the top. Values of one byte have none. */
PORTABLE uint32_t rank_middle(uint32_t value, uint32_t width)
{
	uint32_t half = width == 4 ? value >> 16 : value;

	return (half >> 8 & 0x80) | (half & 0x7f);
}

PORTABLE uint32_t rank_join(uint32_t top, uint32_t middle, uint32_t low, uint32_t width)
{
	uint32_t half = (middle & 0x80) << 8 | top << 7 | (middle & 0x7f);

	return width == 1 ? (top >> 1 | top << 7) & 0xff : width == 2 ? half : half << 16 | low;
}

PORTABLE uint32_t rank_symbol(uint32_t top, uint32_t extra_bits)
{
	return top >> extra_bits << extra_bits;
}

/* A byte for each of the low four bits. */
PORTABLE uint32_t rank_spread(uint32_t bits)
{
	return (bits & 15) * 0x204081U & 0x01010101U;
}

/* Item `i` of those of `width` bytes that lie in `words`. */
PORTABLE uint32_t rank_item(const word32 *words, uint32_t i, uint32_t width)
{
	return words[i * width / 4] >> (i * width % 4 * 8) & 0xffffffffU >> (32 - 8 * width);
}

/* The 32 bits from bit `at` of a section on. */
PORTABLE uint32_t section_bits(const uint8_t *section, uint32_t at)
{
	const word32 *words = (const word32 *)section + at / 32;

	return (uint32_t)(((uint64_t)words[1] << 32 | words[0]) >> at % 32);
}

/* ---- Decoding, of a frame that rank_is_sound() has passed ---- */

/* The RANK_STEP codes from number `at` of a round on. */
PORTABLE uint32_t rank_codes(const uint8_t *round, uint32_t at)
{
	return section_bits(round, 2 * at);
}

/* How many of `count` codes from number `at` on ask the next round. */
PORTABLE uint32_t rank_count_asks(const uint8_t *round, uint32_t at, uint32_t count)
{
	uint32_t asks = 0;

	for (uint32_t done = 0; done < count; done += RANK_STEP) {
		uint32_t codes = rank_codes(round, at + done);

		if (count - done < RANK_STEP)
			codes &= (1U << 2 * (count - done)) - 1;
		asks += count_ones(codes & codes >> 1 & 0x55555555U);
	}
	return asks;
}

/* Decodes the next RANK_STEP top bytes, and moves `place` past them. */
PORTABLE void rank_decode_tops(const uint8_t *frame, const struct rank_layout *layout,
			       struct rank_place *place, uint32_t tops[RANK_STEP / 4])
{
	const struct rank_head *head = (const struct rank_head *)frame;
	uint32_t codes[RANK_ROUNDS], first = place->at[0];

	PORTABLE_UNROLL
	for (int r = 0; r < RANK_ROUNDS; r++)
		codes[r] = rank_codes(frame + layout->round[r], place->at[r]);
	PORTABLE_UNROLL
	for (uint32_t i = 0; i < RANK_STEP; i++) {
		uint32_t rank = 0, symbol;

		PORTABLE_UNROLL
		for (uint32_t r = 0; r < RANK_ROUNDS && rank == 3 * r; r++) {
			rank += codes[r] & 3;
			codes[r] >>= 2;
			place->at[r]++;
		}
		symbol = rank < RANK_SYMBOLS ?
				 head->symbols[rank] :
				 frame[layout->round[RANK_ROUNDS] + place->at[RANK_ROUNDS]++];
		tops[i / 4] = (i % 4 ? tops[i / 4] : 0) | symbol << (i % 4 * 8);
	}
	for (uint32_t bit = 0; bit < head->format.extra_bits; bit++) {
		uint32_t bits =
			*(const word16 *)(frame + layout->extra + (bit * head->count + first) / 8);

		PORTABLE_UNROLL
		for (uint32_t i = 0; i < RANK_STEP / 4; i++)
			tops[i] |= rank_spread(bits >> 4 * i) << bit;
	}
}

/* Decodes the run at `place`, and moves that past it. `width` is the frame's, as a constant. */
PORTABLE void rank_decode_run(const uint8_t *frame, const struct rank_layout *layout,
			      struct rank_place *place, uint32_t width, word32 run[RANK_RUN_WORDS])
{
	bool has_low = width == 4 && ((const struct rank_head *)frame)->has_low;

	PORTABLE_UNROLL
	for (uint32_t step = 0; step < RANK_RUN / RANK_STEP / width; step++) {
		const word32 *middles = (const word32 *)(frame + layout->middle + place->at[0]);
		const word32 *lows = (const word32 *)(frame + layout->low) + place->at[0] / 2;
		uint32_t tops[RANK_STEP / 4];

		rank_decode_tops(frame, layout, place, tops);
		PORTABLE_UNROLL
		for (uint32_t i = 0; i < RANK_STEP; i++) {
			uint32_t byte = (step * RANK_STEP + i) * width;
			uint32_t value = rank_join(rank_item(tops, i, 1),
						   width > 1 ? rank_item(middles, i, 1) : 0,
						   has_low ? rank_item(lows, i, 2) : 0, width);

			run[byte / 4] = (byte % 4 ? run[byte / 4] : 0) | value << (byte % 4 * 8);
		}
	}
}

/* ---- Encoding ---- */

/* Symbols are ranked by their counts in every seventh run, which meets all columns of a matrix. */
#define RANK_SAMPLE 7U

/* The more common symbol has the greater key, and of two equally common, the lower. */
PORTABLE uint32_t rank_key(uint32_t symbol, uint32_t count)
{
	return count << 8 | (255 - symbol);
}

/* A rank's code in each round, from the lowest bits up. Any rank past the symbols escapes. */
PORTABLE uint32_t rank_spelling(uint32_t rank)
{
	return rank < RANK_SYMBOLS ? ((rank % 3 + 1) << (rank / 3 * 2)) - 1 : 0xff;
}

PORTABLE bool rank_run_has_low(const word32 run[RANK_RUN_WORDS])
{
	uint32_t any = 0;

	PORTABLE_UNROLL
	for (uint32_t i = 0; i < RANK_RUN_WORDS; i++)
		any |= run[i];
	return (any & 0xffff) != 0;
}

/* Moves `place` past a run. `spellings` has that of each top byte's symbol. */
PORTABLE void rank_measure_run(const word32 run[RANK_RUN_WORDS], uint32_t width,
			       const uint8_t *spellings, struct rank_place *place)
{
	place->at[0] += RANK_RUN / width;
	PORTABLE_UNROLL
	for (uint32_t i = 0; i < RANK_RUN / width; i++) {
		uint32_t spelling = spellings[rank_top(rank_item(run, i, width), width)];

		PORTABLE_UNROLL
		for (int r = 0; r < RANK_ROUNDS; r++)
			place->at[r + 1] += (spelling >> 2 * r & 3) == 3;
	}
}

/* Encodes RANK_STEP top bytes at `place`, and moves that past them. */
PORTABLE void rank_encode_tops(uint8_t *frame, const struct rank_layout *layout,
			       struct rank_place *place, const uint8_t *spellings,
			       const uint32_t tops[RANK_STEP / 4])
{
	const struct rank_head *head = (const struct rank_head *)frame;
	uint32_t codes[RANK_ROUNDS] = { 0 }, counts[RANK_ROUNDS] = { 0 };

	for (uint32_t bit = 0; bit < head->format.extra_bits; bit++) {
		uint32_t bits = 0;

		/* The product gathers a bit from each of four bytes. */
		PORTABLE_UNROLL
		for (uint32_t i = 0; i < RANK_STEP / 4; i++)
			bits |= (tops[i] >> bit & 0x01010101U) * 0x10204080U >> 28 << 4 * i;
		*(word16 *)(frame + layout->extra + (bit * head->count + place->at[0]) / 8) =
			(uint16_t)bits;
	}
	PORTABLE_UNROLL
	for (uint32_t i = 0; i < RANK_STEP; i++) {
		uint32_t top = rank_item(tops, i, 1), spelling = spellings[top], code = 3;

		PORTABLE_UNROLL
		for (int r = 0; r < RANK_ROUNDS && code == 3; r++) {
			code = spelling >> 2 * r & 3;
			codes[r] |= code << 2 * counts[r]++;
		}
		if (code == 3)
			frame[layout->round[RANK_ROUNDS] + place->at[RANK_ROUNDS]++] =
				(uint8_t)rank_symbol(top, head->format.extra_bits);
	}
	PORTABLE_UNROLL
	for (int r = 0; r < RANK_ROUNDS; r++) {
		word32 *words = (word32 *)(frame + layout->round[r]) + place->at[r] / RANK_STEP;
		uint64_t bits = (uint64_t)codes[r] << (place->at[r] % RANK_STEP * 2);

		if ((uint32_t)bits)
			set_bits(words, (uint32_t)bits);
		if (bits >> 32)
			set_bits(words + 1, (uint32_t)(bits >> 32));
		place->at[r] += counts[r];
	}
}

/* Encodes a run at `place`, and moves that past it. The frame has its head, and zeros after it. */
PORTABLE void rank_encode_run(uint8_t *frame, const struct rank_layout *layout,
			      struct rank_place *place, uint32_t width, const uint8_t *spellings,
			      const word32 run[RANK_RUN_WORDS])
{
	bool has_low = width == 4 && ((const struct rank_head *)frame)->has_low;

	PORTABLE_UNROLL
	for (uint32_t step = 0; step < RANK_RUN / RANK_STEP / width; step++) {
		uint32_t tops[RANK_STEP / 4] = { 0 };

		PORTABLE_UNROLL
		for (uint32_t i = 0; i < RANK_STEP; i++) {
			uint32_t value = rank_item(run, step * RANK_STEP + i, width);

			tops[i / 4] |= rank_top(value, width) << (i % 4 * 8);
			if (width > 1)
				frame[layout->middle + place->at[0] + i] =
					(uint8_t)rank_middle(value, width);
			if (has_low)
				((word16 *)(frame + layout->low))[place->at[0] + i] =
					(uint16_t)value;
		}
		rank_encode_tops(frame, layout, place, spellings, tops);
	}
}
