/* Casts are compared with PyTorch's in tests/analyze. Here: they are the same in all conditions. */
#include "unit.h"

/* A second copy of the code, whose vector width can be held down. */
static int widest_vector = 512;
#define SIMD_MAX_BITS widest_vector
#define convert held_convert
#define convert_supported held_convert_supported
#define convert_watch held_convert_watch
#include "base/convert.c" /* NOLINT(bugprone-suspicious-include) */

#define CELLS ((size_t)65536 + 37)
#define ROOM (CELLS * MAX_CELL_SIZE + 64)
#define GUARD 0xa5

static uint8_t input[ROOM], expected[ROOM], found[ROOM];

/* Every 16-bit pattern comes first. Noise is rich in subnormals and NaNs of the wider types. */
static void fill_input(void)
{
	uint64_t seed = 1;

	for (size_t i = 0; i < ROOM / 2; i++) {
		uint16_t bits = i < 65536 ? i : unit_random(&seed, 0);

		memcpy(input + 2 * i, &bits, 2);
	}
}

static size_t output_size(struct conversion how)
{
	return dtype_bytes(how.wanted, dtypes[how.stored].cell_values);
}

/* One cell at a time takes the scalar code, in the default rounding mode. */
static void expect(struct conversion how)
{
	for (size_t i = 0; i < CELLS; i++)
		convert(how, expected + i * output_size(how),
			input + 1 + i * dtypes[how.stored].cell_size, 1);
}

static void check(struct conversion how)
{
	size_t bytes = CELLS * output_size(how);

	memset(found, GUARD, bytes + 4);
	convert(how, found + 3, input + 1, CELLS);
	ck_assert_msg(!memcmp(found + 3, expected, bytes), "%s to %s to %s, fix-ups %d",
		      dtypes[how.stored].name, dtypes[how.shown].name, dtypes[how.wanted].name,
		      how.fixups);
	ck_assert(found[2] == GUARD && found[3 + bytes] == GUARD);
}

static void check_in_odd_float_modes(struct conversion how)
{
	static const int modes[] = { FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO };

	for (size_t i = 0; i < COUNT_OF(modes); i++) {
		fesetround(modes[i]);
		feclearexcept(FE_ALL_EXCEPT);
		feenableexcept(FE_OVERFLOW | FE_INVALID);
#ifdef __x86_64__
		_mm_setcsr(_mm_getcsr() | 0x8040); /* flush to zero, and subnormals are zero */
		unsigned before = _mm_getcsr();
#endif
		check(how);
#ifdef __x86_64__
		ck_assert_uint_eq(_mm_getcsr(), before);
#endif
		ck_assert_int_eq(fegetround(), modes[i]);
		fesetenv(FE_DFL_ENV);
	}
}

START_TEST(width_alignment_and_float_mode_change_nothing)
{
	fill_input();
	for (int to = CKPTFS_BOOL; to < DTYPE_COUNT; to++) {
		for (int fixups = 0; convert_supported(_i, to) && fixups < 8; fixups += 7) {
			struct conversion how = { _i, _i, to, fixups };

			expect(how);
			for (widest_vector = 128; widest_vector <= 512; widest_vector *= 2)
				check(how);
			check_in_odd_float_modes(how);
		}
	}
}

START_TEST(the_shown_dtype_rounds_first)
{
	float value = 1 + 0x1p-9F + 0x1p-20F;
	double result;

	convert((struct conversion){ CKPTFS_F32, CKPTFS_BF16, CKPTFS_F64, 0 }, &result, &value, 1);
	ck_assert(result == 1);
	convert((struct conversion){ CKPTFS_F32, CKPTFS_F16, CKPTFS_F64, 0 }, &result, &value, 1);
	ck_assert(result == 1 + 0x1p-9);
}

START_TEST(fixups_work_on_each_part_of_a_complex_number)
{
	static const uint8_t big_endian[] = { 0x3f, 0x80, 0, 0, 0x40, 0, 0, 0 };
	struct conversion how = { CKPTFS_C64, CKPTFS_C64, CKPTFS_C64, FIXUP_BIG_ENDIAN };
	float parts[2];

	convert(how, parts, big_endian, 1);
	ck_assert(parts[0] == 1 && parts[1] == 2);
	how.fixups |= FIXUP_CONJUGATE;
	convert(how, parts, big_endian, 1);
	ck_assert(parts[0] == 1 && parts[1] == -2);
	how.fixups |= FIXUP_NEGATE;
	convert(how, parts, big_endian, 1);
	ck_assert(parts[0] == -1 && parts[1] == 2);
}

START_TEST(narrow_types_only_widen)
{
	ck_assert(convert_supported(CKPTFS_F8_E4M3, CKPTFS_F32));
	ck_assert(!convert_supported(CKPTFS_F32, CKPTFS_F8_E4M3));
	ck_assert(!convert_supported(CKPTFS_I32, CKPTFS_F32));
	ck_assert(!convert_supported(CKPTFS_F6_E2M3, CKPTFS_F32));
	ck_assert(!convert_supported(DTYPE_COUNT, CKPTFS_F32));
}

UNIT_SUITE(casts)
{
	tcase_add_loop_test(tests, width_alignment_and_float_mode_change_nothing, CKPTFS_BOOL,
			    DTYPE_COUNT);
	tcase_add_test(tests, the_shown_dtype_rounds_first);
	tcase_add_test(tests, fixups_work_on_each_part_of_a_complex_number);
	tcase_add_test(tests, narrow_types_only_widen);
}
