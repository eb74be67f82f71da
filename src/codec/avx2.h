/* The rank code's inner loops for x86-64 with AVX2 and BMI2. Private to this folder. */
#pragma once

#include <stddef.h>

#include "base/simd.h"
#include "codec/frame.h"

#if defined(__x86_64__) && SIMD_MAX_BITS >= 256
#define RANK_HAS_AVX2

static inline bool rank_has_avx2(void)
{
	return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
}
#endif

/* Values that go through each step together, staying in the first-level cache. */
#define RANK_STRIP 1024U

/* The later rounds and the escapes of a frame, before their lengths are known. */
struct rank_tails {
	uint64_t rounds[RANK_ROUNDS - 1][FRAME_SIZE / 32 + 1];
	uint8_t escapes[FRAME_SIZE];
};

/* As their namesakes in codec/decode.c. */
const uint8_t *rank_expand_avx2(const uint8_t *codes, uint32_t count, const uint8_t symbols[3],
				const uint8_t *answers, uint8_t *out);
void rank_add_bits_avx2(const uint8_t *plane, uint32_t bit, uint8_t *tops);
/* Encodes a strip's top bytes, and moves `place` past them. Each round's first word begins as 0. */
void rank_encode_strip_avx2(uint8_t *frame, const struct rank_layout *layout,
			    struct rank_place *place, const uint8_t *tops,
			    struct rank_tails *tails);
