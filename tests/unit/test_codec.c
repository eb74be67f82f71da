/* The rank code: the vector code and the kernels' logic agree, and no damage passes as sound. */
#include "../gpu/double/kernels.h"
#include "codec/rank.h"
#include "unit.h"

static const enum ckptfs_dtype floats[] = { CKPTFS_BF16,    CKPTFS_F16,	    CKPTFS_F32,
					    CKPTFS_F8_E4M3, CKPTFS_F8_E5M2, CKPTFS_F8_E8M0 };

static _Alignas(FRAME_ALIGN) uint8_t data[FRAME_SIZE], frame[FRAME_SIZE], other[FRAME_SIZE];

/* Exponents that halve in frequency, with one value in `noise` drawn from all bit patterns. */
static void fill(struct rank_format format, uint32_t size, uint64_t noise, uint64_t *seed)
{
	uint32_t base = unit_random(seed, 256), low = unit_random(seed, 2) ? 0xffff : 0;

	memset(data, 0, sizeof(data));
	for (uint32_t at = 0; at < size; at += format.width) {
		uint64_t bits = unit_random(seed, 0);
		uint32_t symbol = base + __builtin_ctzll(unit_random(seed, 0) | 1ULL << 20);
		uint32_t top = symbol << format.extra_bits | bits % (1U << format.extra_bits);
		uint32_t value =
			rank_join(top & 0xff, bits >> 8 & 0xff, bits >> 16 & low, format.width);

		if (!unit_random(seed, noise))
			value = (uint32_t)(bits >> 32);
		memcpy(data + at, &value, format.width);
	}
}

START_TEST(every_way_gives_the_same_bytes)
{
	struct rank_format format = rank_format_of(floats[_i]);
	uint64_t seed = _i + 1;

	for (uint32_t size = FRAME_GRAIN; size <= FRAME_SIZE; size += FRAME_GRAIN) {
		uint32_t length;

		fill(format, size, size % (3 * FRAME_GRAIN) ? 100 : UINT64_MAX, &seed);
		length = rank_encode(format, data, size, frame);
		ck_assert(length && rank_is_sound(frame, length, size));
		ck_assert(!rank_is_sound(frame, length, size - FRAME_GRAIN));
		ck_assert_uint_eq(rank_encode_plainly(format, data, size, other), length);
		ck_assert(!memcmp(frame, other, length));
		memset(other, 1, sizeof(other));
		rank_decode(frame, other, FRAME_SIZE);
		ck_assert(!memcmp(data, other, FRAME_SIZE));
		decode_as_kernel(frame, other);
		ck_assert(!memcmp(data, other, FRAME_SIZE));
	}
	fill(format, FRAME_SIZE, 1, &seed);
	ck_assert_uint_eq(rank_encode(format, data, FRAME_SIZE, frame), 0);
	ck_assert_uint_eq(rank_encode_plainly(format, data, FRAME_SIZE, frame), 0);
}
END_TEST

/* The sample sees one value, and the runs between hold nothing but escapes. */
START_TEST(a_misleading_sample_is_stored_raw)
{
	struct rank_format format = rank_format_of(floats[_i]);

	memset(data, 0xff, sizeof(data));
	for (uint32_t at = 0; at < FRAME_SIZE; at += RANK_SAMPLE * RANK_RUN)
		memset(data + at, 0, RANK_RUN);
	ck_assert_uint_eq(rank_encode(format, data, FRAME_SIZE, frame),
			  rank_encode_plainly(format, data, FRAME_SIZE, other));
	ck_assert(format.width == 4 || !rank_encode(format, data, FRAME_SIZE, frame));
}
END_TEST

/* In buffers of the exact sizes, for the sanitizer. */
START_TEST(a_changed_frame_is_refused_or_stays_in_bounds)
{
	struct rank_format format = rank_format_of(floats[_i]);
	AUTO_FREE uint8_t *exact = NULL, *out = malloc(FRAME_GRAIN);
	uint32_t length, refused = 0;
	uint64_t seed = _i + 1;

	fill(format, FRAME_GRAIN, 50, &seed);
	length = rank_encode(format, data, FRAME_GRAIN, frame);
	exact = memcpy(malloc(length), frame, length);
	for (uint32_t at = 0; at < length; at++) {
		exact[at] ^= 1 + unit_random(&seed, 255);
		if (rank_is_sound(exact, length, FRAME_GRAIN)) {
			rank_decode(exact, out, FRAME_GRAIN);
			decode_as_kernel(exact, other);
			ck_assert(!memcmp(out, other, FRAME_GRAIN));
		} else {
			refused++;
		}
		exact[at] = frame[at];
	}
	ck_assert_uint_gt(refused, 100);
	while (length--)
		ck_assert(!rank_is_sound(exact, length, FRAME_GRAIN));
}
END_TEST

UNIT_SUITE(codec)
{
	tcase_add_loop_test(tests, every_way_gives_the_same_bytes, 0, COUNT_OF(floats));
	tcase_add_loop_test(tests, a_misleading_sample_is_stored_raw, 0, COUNT_OF(floats));
	tcase_add_loop_test(tests, a_changed_frame_is_refused_or_stays_in_bounds, 0,
			    COUNT_OF(floats));
}
