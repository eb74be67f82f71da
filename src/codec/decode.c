/*
 * A processor decodes a frame's rounds from the last to the first: the symbols of each round are
 * the answers to the asks of the one before.
 */
#include "codec/avx2.h"
#include "codec/differ.h"
#include "codec/rank.h"

#define MAX_EXTRA_BITS 4

_Static_assert(sizeof(struct rank_head) == 32, "the stored form");

SIMD_INLINE void count_asks_loop(const word64 *codes, size_t words, uint32_t *out)
{
	const uint64_t even = 0x5555555555555555U;
	uint32_t asks = 0;

	for (size_t i = 0; i < words; i += 2)
		asks += (uint32_t)__builtin_popcountll((codes[i] & codes[i] >> 1 & even) |
						       (codes[i + 1] & codes[i + 1] << 1 & ~even));
	*out = asks;
}

SIMD_FUNCTION(count_asks, (const word64 *codes, size_t words, uint32_t *out), (codes, words, out))

bool rank_is_sound(const uint8_t *frame, uint32_t length, uint32_t size)
{
	const struct rank_head *head = (const struct rank_head *)frame;
	struct rank_layout layout;
	uint32_t width;

	if (length < sizeof(*head) || length > FRAME_SIZE)
		return false;
	width = head->format.width;
	if ((width != 1 && width != 2 && width != 4) || head->format.extra_bits > MAX_EXTRA_BITS ||
	    head->has_low > (width == 4) || !head->count || head->count > size / width ||
	    head->count * width % FRAME_GRAIN)
		return false;
	layout = rank_layout_of(head);
	if (layout.length != length)
		return false;
	/* So no round is asked for more codes than it has. */
	for (int r = 0; r < RANK_ROUNDS; r++) {
		uint32_t asks;

		count_asks((const word64 *)(frame + layout.round[r]),
			   (layout.round[r + 1] - layout.round[r]) / sizeof(word64), &asks);
		if (asks != head->asks[r])
			return false;
	}
	return true;
}

/* Writes the symbols of `count` codes, and returns the answers that are left. */
static const uint8_t *expand(const uint8_t *codes, uint32_t count, const uint8_t symbols[3],
			     const uint8_t *answers, uint8_t *out)
{
	const uint8_t known[4] = { symbols[0], symbols[1], symbols[2], 0 };

#ifdef RANK_HAS_AVX2
	if (rank_has_avx2())
		return rank_expand_avx2(codes, count, symbols, answers, out);
#endif
	for (size_t at = 0; at < count; at += 4) {
		uint32_t four = codes[at / 4];

		SIMD_UNROLL
		for (size_t i = 0; i < 4; i++, four >>= 2) {
			uint32_t asks = (four & 3) == 3;

			/* NOLINTNEXTLINE(clang-analyzer-core.Undefined*): masked if unset */
			out[at + i] = (uint8_t)(known[four & 3] | (*answers & -asks));
			answers += asks;
		}
	}
	return answers;
}

/* Sets one of the extra bits in a strip's top bytes. */
static void add_bits(const uint8_t *plane, uint32_t bit, uint8_t *tops)
{
#ifdef RANK_HAS_AVX2
	if (rank_has_avx2()) {
		rank_add_bits_avx2(plane, bit, tops);
		return;
	}
#endif
	for (uint32_t i = 0; i < RANK_STRIP / 4; i++)
		((word32 *)tops)[i] |= rank_spread(plane[i / 2] >> i % 2 * 4) << bit;
}

/* `lows` is NULL if they are zero. */
SIMD_INLINE void join_loop(uint32_t width, void *restrict values, const uint8_t *restrict tops,
			   const uint8_t *restrict middles, const word16 *restrict lows)
{
	if (width == 1)
		for (size_t i = 0; i < RANK_STRIP; i++)
			((uint8_t *)values)[i] = (uint8_t)rank_join(tops[i], 0, 0, 1);
	else if (width == 2)
		for (size_t i = 0; i < RANK_STRIP; i++)
			((word16 *)values)[i] = (uint16_t)rank_join(tops[i], middles[i], 0, 2);
	else if (lows)
		for (size_t i = 0; i < RANK_STRIP; i++)
			((word32 *)values)[i] = rank_join(tops[i], middles[i], lows[i], 4);
	else
		for (size_t i = 0; i < RANK_STRIP; i++)
			((word32 *)values)[i] = rank_join(tops[i], middles[i], 0, 4);
}

SIMD_FUNCTION(join,
	      (uint32_t width, void *restrict values, const uint8_t *restrict tops,
	       const uint8_t *restrict middles, const word16 *restrict lows),
	      (width, values, tops, middles, lows))

void rank_decode(const uint8_t *frame, uint8_t *data, uint32_t size)
{
	const struct rank_head *head = (const struct rank_head *)frame;
	const struct rank_layout layout = rank_layout_of(head);
	const uint8_t *answers = frame + layout.round[RANK_ROUNDS];
	_Alignas(64) uint8_t later[2][FRAME_SIZE + 64], tops[RANK_STRIP];
	size_t width = head->format.width;

	for (size_t r = RANK_ROUNDS - 1; r > 0; r--) {
		expand(frame + layout.round[r], head->asks[r - 1], head->symbols + 3 * r, answers,
		       later[r % 2]);
		answers = later[r % 2];
	}
	for (size_t at = 0; at < head->count; at += RANK_STRIP) {
		prefetch_ahead((const char *)data + at * width, RANK_STRIP * width);
		answers = expand(frame + layout.round[0] + at / 4, RANK_STRIP, head->symbols,
				 answers, tops);
		for (size_t bit = 0; bit < head->format.extra_bits; bit++)
			add_bits(frame + layout.extra + (bit * head->count + at) / 8, bit, tops);
		join(width, data + at * width, tops, frame + layout.middle + (width > 1 ? at : 0),
		     head->has_low ? (const word16 *)(frame + layout.low) + at : NULL);
	}
	memset(data + head->count * width, 0, size - head->count * width);
}

void frame_decode(const struct frame *frame, uint8_t *data)
{
	if (frame->coded) {
		rank_decode(frame->data, data, FRAME_SIZE);
	} else {
		memcpy(data, frame->data, frame->length);
		memset(data + frame->length, 0, FRAME_SIZE - frame->length);
	}
	changes_apply(frame->changes, frame->changes_length, data);
}
