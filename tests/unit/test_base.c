#include "base/box.h"
#include "base/options.h"
#include "base/table.h"
#include "unit.h"

static struct ckptfs_error err;

static void assert_box(const char *text, const char *expected)
{
	CLEANUP(buf_free) struct buf out = { 0 };
	struct box box;

	assert_ok(box_parse(&box, text, 2, (int64_t[]){ 10, 7 }, &err));
	box_format(&out, box.ndim, box.start, box.size);
	ck_assert_str_eq(out.data, expected);
}

START_TEST(boxes_parse)
{
	const int64_t shape[] = { 10, 7 };
	struct box box;

	assert_box(":", "0:10,0:7");
	assert_box("2:", "2:10,0:7");
	assert_box(":3, 4:4", "0:3,4:4");
	assert_box("3of4,1of2", "9:10,4:7");
	assert_box("5of6", "10:10,0:7");
	assert_ok(box_parse(&box, ":", 0, NULL, &err));
	assert_fails(box_parse(&box, "0:11", 2, shape, &err), ERANGE, "outside dimension 0");
	assert_fails(box_parse(&box, "5:4", 2, shape, &err), ERANGE, "outside");
	assert_fails(box_parse(&box, "0of0", 2, shape, &err), ERANGE, "outside");
	assert_fails(box_parse(&box, "0:99999999999999999999", 2, shape, &err), ERANGE, "outside");
	assert_fails(box_parse(&box, ":,:,:", 2, shape, &err), ERANGE, "more terms");
	assert_fails(box_parse(&box, "3", 2, shape, &err), EINVAL, "START:STOP");
	assert_fails(box_parse(&box, "-1:", 2, shape, &err), EINVAL, "START:STOP");
	assert_fails(box_parse(&box, "1:2,", 2, shape, &err), EINVAL, "START:STOP");
}
END_TEST

START_TEST(sizes_parse)
{
	uint64_t size;

	assert_ok(parse_size("cache", "1.5G", 0, UINT64_MAX, &size, &err));
	ck_assert_uint_eq(size, 1610612736);
	assert_ok(parse_size("cache", "4 MiB", 0, UINT64_MAX, &size, &err));
	ck_assert_uint_eq(size, 4194304);
	assert_ok(parse_size("cache", "2gb", 0, UINT64_MAX, &size, &err));
	ck_assert_uint_eq(size, 2000000000);
	assert_fails(parse_size("cache", "1,5G", 0, UINT64_MAX, &size, &err), EINVAL, "not a size");
	assert_fails(parse_size("cache", "-1", 0, UINT64_MAX, &size, &err), EINVAL, "not a size");
	assert_fails(parse_size("cache", "9999999999T", 0, UINT64_MAX, &size, &err), EINVAL,
		     "not from");
}
END_TEST

START_TEST(messages_are_safe_and_keep_their_cause)
{
	char name[3000];

	error_format(&err, EBADMSG, "%s", "a\033[2J\xff\xc2\x9b\xc3\xa9\n");
	ck_assert_str_eq(err.message, "a\\x1b[2J\\xff\\x9b\xc3\xa9\\x0a");
	memset(name, 'n', sizeof(name));
	error_format(&err, EBADMSG, "file: tensor '%.*s': the cause", (int)sizeof(name), name);
	ck_assert(!strncmp(err.message, "file: tensor 'nnn", 17));
	ck_assert_ptr_nonnull(strstr(err.message, "nnn': the cause"));
}
END_TEST

START_TEST(table_agrees_with_an_array)
{
	CLEANUP(table_free) struct table table = { 0 };
	static uint32_t keys[300];
	bool present[COUNT_OF(keys)] = { 0 };
	uint64_t seed = 1;

	for (int i = 0; i < 20000; i++) {
		uint32_t k = (uint32_t)unit_random(&seed, COUNT_OF(keys));

		keys[k] = k;
		ck_assert_ptr_eq(table_get(&table, &k, sizeof(k)), present[k] ? &keys[k] : NULL);
		if (present[k])
			table_remove(&table, &k, sizeof(k));
		else
			ck_assert_int_eq(table_put(&table, &keys[k], sizeof(k), &keys[k]), 0);
		present[k] = !present[k];
	}
}
END_TEST

UNIT_SUITE(base)
{
	tcase_add_test(tests, boxes_parse);
	tcase_add_test(tests, sizes_parse);
	tcase_add_test(tests, messages_are_safe_and_keep_their_cause);
	tcase_add_test(tests, table_agrees_with_an_array);
}
