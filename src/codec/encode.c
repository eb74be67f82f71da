#include "codec/avx2.h"
#include "codec/rank.h"

#define TOPS 256

/* Calls `function` with a width that is a constant. */
#define WITH_WIDTH(width, function, ...)           \
	((width) == 1 ? function(1, __VA_ARGS__) : \
	 (width) == 2 ? function(2, __VA_ARGS__) : \
			function(4, __VA_ARGS__))

struct rank_format rank_format_of(enum ckptfs_dtype dtype)
{
	static const struct rank_format formats[DTYPE_COUNT] = {
		[CKPTFS_BF16] = { 2, 0 },    [CKPTFS_F16] = { 2, 3 },
		[CKPTFS_C32] = { 2, 3 },     [CKPTFS_F32] = { 4, 0 },
		[CKPTFS_C64] = { 4, 0 },     [CKPTFS_F8_E8M0] = { 1, 0 },
		[CKPTFS_F8_E4M3] = { 1, 4 }, [CKPTFS_F8_E4M3FNUZ] = { 1, 4 },
		[CKPTFS_F8_E5M2] = { 1, 3 }, [CKPTFS_F8_E5M2FNUZ] = { 1, 3 },
	};

	return formats[dtype];
}

/* ---- Choosing the symbols ---- */

/* Neighbours count apart, so that an increment seldom waits for the one before. */
SIMD_INLINE void sample(uint32_t width, const uint8_t *data, uint32_t size,
			uint16_t counts[4][TOPS])
{
	const uint32_t values = RANK_RUN / width;

	for (uint32_t at = 0; at < size; at += RANK_SAMPLE * RANK_RUN) {
#pragma GCC unroll 64
		for (uint32_t i = 0; i < values; i++)
			counts[i % 4]
			      [rank_top(rank_item((const word32 *)(data + at), i, width), width)]++;
	}
}

static bool has_low(const uint8_t *data, uint32_t size)
{
	for (uint32_t at = 0; at < size; at += RANK_RUN)
		if (rank_run_has_low((const word32 *)(data + at)))
			return true;
	return false;
}

/* Writes all of the head but `asks`. */
static struct rank_head *begin_frame(struct rank_format format, const uint8_t *data, uint32_t size,
				     uint8_t *frame)
{
	struct rank_head *head = (struct rank_head *)frame;
	uint32_t best[RANK_SYMBOLS] = { 0 }, step = 1U << format.extra_bits;
	uint16_t counts[4][TOPS] = { 0 };

	WITH_WIDTH(format.width, sample, data, size, counts);
	for (uint32_t symbol = 0; symbol < TOPS; symbol += step) {
		uint32_t count = 0, key;

		for (uint32_t top = symbol; top < symbol + step; top++)
			count += counts[0][top] + counts[1][top] + counts[2][top] + counts[3][top];
		key = rank_key(symbol, count);
		for (int rank = RANK_SYMBOLS - 1; rank >= 0 && key > best[rank]; rank--) {
			if (rank + 1 < RANK_SYMBOLS)
				best[rank + 1] = best[rank];
			best[rank] = key;
		}
	}
	*head = (struct rank_head){ .format = format,
				    .has_low = format.width == 4 && has_low(data, size),
				    .count = size / format.width };
	for (int rank = 0; rank < RANK_SYMBOLS; rank++)
		head->symbols[rank] = (uint8_t)~best[rank];
	return head;
}

/* Some value has the first symbol, so the counts fit. False if the frame is not worthwhile. */
static bool end_head(struct rank_head *head, const struct rank_place *end,
		     struct rank_layout *layout)
{
	for (int r = 0; r < RANK_ROUNDS; r++)
		head->asks[r] = (uint16_t)end->at[r + 1];
	*layout = rank_layout_of(head);
	return rank_is_worthwhile(layout->length, head->count * head->format.width);
}

/* ---- Run by run ---- */

SIMD_INLINE uint32_t encode_runs(uint32_t width, const uint8_t *data, uint32_t size,
				 const uint8_t *spellings, uint8_t *frame)
{
	struct rank_place end = { 0 }, place = { 0 };
	struct rank_layout layout;

	for (uint32_t at = 0; at < size; at += RANK_RUN)
		rank_measure_run((const word32 *)(data + at), width, spellings, &end);
	if (!end_head((struct rank_head *)frame, &end, &layout))
		return 0;
	memset(frame + layout.low, 0, layout.length - layout.low);
	for (uint32_t at = 0; at < size; at += RANK_RUN)
		rank_encode_run(frame, &layout, &place, width, spellings,
				(const word32 *)(data + at));
	return layout.length;
}

uint32_t rank_encode_plainly(struct rank_format format, const uint8_t *data, uint32_t size,
			     uint8_t *frame)
{
	const struct rank_head *head = begin_frame(format, data, size, frame);
	uint8_t spellings[TOPS];

	memset(spellings, (int)rank_spelling(RANK_SYMBOLS), sizeof(spellings));
	for (uint32_t rank = 0; rank < RANK_SYMBOLS; rank++)
		memset(spellings + head->symbols[rank], (int)rank_spelling(rank),
		       1U << format.extra_bits);
	return WITH_WIDTH(format.width, encode_runs, data, size, spellings, frame);
}

/* ---- Strip by strip ---- */

#ifdef RANK_HAS_AVX2
SIMD_INLINE void split_loop(uint32_t width, const void *restrict values, uint8_t *restrict tops,
			    uint8_t *restrict middles, word16 *restrict lows)
{
	if (width == 1) {
		for (size_t i = 0; i < RANK_STRIP; i++)
			tops[i] = (uint8_t)rank_top(((const uint8_t *)values)[i], 1);
	} else if (width == 2) {
		for (size_t i = 0; i < RANK_STRIP; i++) {
			tops[i] = (uint8_t)rank_top(((const word16 *)values)[i], 2);
			middles[i] = (uint8_t)rank_middle(((const word16 *)values)[i], 2);
		}
	} else {
		for (size_t i = 0; i < RANK_STRIP; i++) {
			tops[i] = (uint8_t)rank_top(((const word32 *)values)[i], 4);
			middles[i] = (uint8_t)rank_middle(((const word32 *)values)[i], 4);
		}
	}
	if (lows)
		for (size_t i = 0; i < RANK_STRIP; i++)
			lows[i] = (uint16_t)((const word32 *)values)[i];
}

SIMD_FUNCTION(split,
	      (uint32_t width, const void *restrict values, uint8_t *restrict tops,
	       uint8_t *restrict middles, word16 *restrict lows),
	      (width, values, tops, middles, lows))

/* Up to the end of the first round, any frame is shorter than its values. */
static uint32_t encode_strips(struct rank_format format, const uint8_t *data, uint32_t size,
			      uint8_t *frame)
{
	struct rank_head *head = begin_frame(format, data, size, frame);
	struct rank_layout layout = rank_layout_of(head);
	_Alignas(64) uint8_t tops[RANK_STRIP];
	struct rank_place place = { 0 };
	struct rank_tails tails;

	for (int r = 1; r < RANK_ROUNDS; r++)
		tails.rounds[r - 1][0] = 0;
	for (size_t at = 0; at < head->count; at += RANK_STRIP) {
		split(format.width, data + at * format.width, tops, frame + layout.middle + at,
		      head->has_low ? (word16 *)(frame + layout.low) + at : NULL);
		rank_encode_strip_avx2(frame, &layout, &place, tops, &tails);
	}
	if (!end_head(head, &place, &layout))
		return 0;
	memset(frame + layout.round[1], 0, layout.length - layout.round[1]);
	for (int r = 1; r < RANK_ROUNDS; r++)
		memcpy(frame + layout.round[r], tails.rounds[r - 1], div_up(place.at[r], 4));
	memcpy(frame + layout.round[RANK_ROUNDS], tails.escapes, place.at[RANK_ROUNDS]);
	return layout.length;
}
#endif

uint32_t rank_encode(struct rank_format format, const uint8_t *data, uint32_t size, uint8_t *frame)
{
#ifdef RANK_HAS_AVX2
	if (rank_has_avx2())
		return encode_strips(format, data, size, frame);
#endif
	return rank_encode_plainly(format, data, size, frame);
}
