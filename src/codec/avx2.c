/* 32 values at a time. */
#include "codec/avx2.h"

#ifdef RANK_HAS_AVX2
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))
#define GROUP 32U
#define EVEN_BITS 0x5555555555555555U

static inline uint64_t asks_in(uint64_t codes)
{
	return codes & codes >> 1 & EVEN_BITS;
}

/* A byte of ones for each bit that is set. */
static inline AVX2 __m256i spread_bits(uint32_t bits)
{
	const __m256i own = _mm256_set1_epi64x((int64_t)0x8040201008040201);
	const __m256i bytes =
		_mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);

	return _mm256_cmpeq_epi8(_mm256_shuffle_epi8(_mm256_set1_epi32((int)bits), bytes) & own,
				 own);
}

AVX2 void rank_add_bits_avx2(const uint8_t *plane, uint32_t bit, uint8_t *tops)
{
	const __m256i value = _mm256_set1_epi8((char)(1 << bit));

	for (uint32_t g = 0; g < RANK_STRIP / GROUP; g++)
		((__m256i *)tops)[g] |= spread_bits(((const word32 *)plane)[g]) & value;
}

/* For each byte, the sum of those before it in its half. */
static inline AVX2 __m256i sum_before(__m256i bytes)
{
	bytes = _mm256_bslli_epi128(bytes, 1);
	bytes = _mm256_add_epi8(bytes, _mm256_bslli_epi128(bytes, 1));
	bytes = _mm256_add_epi8(bytes, _mm256_bslli_epi128(bytes, 2));
	bytes = _mm256_add_epi8(bytes, _mm256_bslli_epi128(bytes, 4));
	return _mm256_add_epi8(bytes, _mm256_bslli_epi128(bytes, 8));
}

AVX2 const uint8_t *rank_expand_avx2(const uint8_t *codes, uint32_t count, const uint8_t symbols[3],
				     const uint8_t *answers, uint8_t *out)
{
	const __m256i own = _mm256_set1_epi32((int)0xc0300c03);
	const __m256i fourfold = _mm256_setr_epi32(0, 0x01010101, 0x02020202, 0x03030303,
						   0x04040404, 0x05050505, 0x06060606, 0x07070707);
	/* A code is looked up as it lies in its nibble: as itself, or times four. */
	const __m256i table = _mm256_broadcastsi128_si256(_mm_setr_epi32(
		symbols[0] | symbols[1] << 8 | symbols[2] << 16, symbols[1], symbols[2], 0));

	for (size_t g = 0; g * GROUP < count; g++) {
		__m256i word = _mm256_set1_epi64x((int64_t)((const word64 *)codes)[g]);
		__m256i code = _mm256_shuffle_epi8(word, fourfold) & own;
		__m256i asks = _mm256_cmpeq_epi8(code, own);
		uint32_t mask = (uint32_t)_mm256_movemask_epi8(asks);
		__m256i known = _mm256_shuffle_epi8(table, (code | _mm256_srli_epi16(code, 4)) &
								   _mm256_set1_epi8(15));
		__m256i next = _mm256_loadu2_m128i(
			(const __m128i *)(answers + _mm_popcnt_u32(mask & 0xffff)),
			(const __m128i *)answers);

		((__m256i *)out)[g] =
			known |
			(asks & _mm256_shuffle_epi8(next, sum_before(_mm256_abs_epi8(asks))));
		answers += _mm_popcnt_u32(mask);
	}
	return answers;
}

/* Exchanges the bits of `mask` with those `shift` above them. */
static inline AVX2 __m256i swap_bits(__m256i words, int mask, int shift)
{
	__m256i change = (words ^ _mm256_srli_epi32(words, shift)) & _mm256_set1_epi32(mask);

	return words ^ change ^ _mm256_slli_epi32(change, shift);
}

/* From a byte of four codes for each value, to a word of 32 codes for each round. */
static inline AVX2 __m256i by_round(__m256i spellings)
{
	const __m256i bytes = _mm256_broadcastsi128_si256(
		_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));

	spellings = swap_bits(swap_bits(spellings, 0x00cc00cc, 6), 0x0000f0f0, 12);
	return _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(spellings, bytes),
					   _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

static AVX2 void spell_strip(const struct rank_head *head, const __m256i *tops, __m256i *codes)
{
	const __m256i mask = _mm256_set1_epi8((char)rank_symbol(0xff, head->format.extra_bits));
	__m256i symbols[RANK_SYMBOLS];

	for (int rank = 0; rank < RANK_SYMBOLS; rank++)
		symbols[rank] = _mm256_set1_epi8((char)head->symbols[rank]);
	for (uint32_t g = 0; g < RANK_STRIP / GROUP; g++) {
		__m256i symbol = tops[g] & mask, unlike_escape = _mm256_setzero_si256();

#pragma GCC unroll 12
		for (int rank = 0; rank < RANK_SYMBOLS; rank++)
			unlike_escape |= _mm256_cmpeq_epi8(symbol, symbols[rank]) &
					 _mm256_set1_epi8((char)~rank_spelling(rank));
		codes[g] = by_round(~unlike_escape);
	}
}

/* PEXT keeps a round's codes of just the values that asked for it. */
AVX2 void rank_encode_strip_avx2(uint8_t *frame, const struct rank_layout *layout,
				 struct rank_place *place, const uint8_t *tops,
				 struct rank_tails *tails)
{
	const struct rank_head *head = (const struct rank_head *)frame;
	word64 *first = (word64 *)(frame + layout->round[0]) + place->at[0] / GROUP;
	_Alignas(__m256i) word64 codes[RANK_STRIP / GROUP][RANK_ROUNDS];

	for (uint32_t bit = 0; bit < head->format.extra_bits; bit++) {
		word32 *plane =
			(word32 *)(frame + layout->extra + (bit * head->count + place->at[0]) / 8);

		for (uint32_t g = 0; g < RANK_STRIP / GROUP; g++)
			plane[g] = (uint32_t)_mm256_movemask_epi8(
				_mm256_slli_epi16(((const __m256i *)tops)[g], (int)(7 - bit)));
	}
	spell_strip(head, (const __m256i *)tops, (__m256i *)codes);
	for (int r = 1; r < RANK_ROUNDS; r++) {
		uint64_t *round = tails->rounds[r - 1];
		uint32_t bit = 2 * place->at[r];
		uint64_t open = round[bit / 64];

		for (uint32_t g = 0; g < RANK_STRIP / GROUP; g++) {
			uint64_t asked = 3 * asks_in(codes[g][r - 1]);
			uint64_t bits = _pext_u64(codes[g][r], asked);
			uint32_t next = bit + (uint32_t)_mm_popcnt_u64(asked);
			uint64_t stays = (uint64_t)(next / 64 - bit / 64) - 1;

			round[bit / 64] = open |= bits << bit % 64;
			open = (open & stays) | bits >> 1 >> (~bit % 64);
			bit = next;
		}
		round[bit / 64] = open;
		place->at[r] = bit / 2;
	}
	for (size_t g = 0; g < RANK_STRIP / GROUP; g++) {
		first[g] = codes[g][0];
		for (uint64_t asks = asks_in(codes[g][RANK_ROUNDS - 1]); asks; asks &= asks - 1)
			tails->escapes[place->at[RANK_ROUNDS]++] = (uint8_t)rank_symbol(
				tops[g * GROUP + _tzcnt_u64(asks) / 2], head->format.extra_bits);
	}
	place->at[0] += RANK_STRIP;
}
#endif
