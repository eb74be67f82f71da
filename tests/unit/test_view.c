#include <stdio.h>

#include "catalog/build.h"
#include "unit.h"
#include "view/names.h"
#include "view/stream.h"
#include "view/summary.h"

#define ROWS 12000
#define SHARDS 4
#define SHARD_COLUMNS 250
#define COLUMNS (SHARDS * SHARD_COLUMNS)
#define SIZE ((uint64_t)ROWS * COLUMNS * 4)

static struct ckptfs_error err;
static struct catalog *catalog;
static struct engine *engine;
static struct view *view;
static struct view_stream *stream;

/* A matrix in column shards whose values count up, with `missing` rows cut from the last shard. */
static void open_matrix(int64_t missing)
{
	AUTO_FREE char *path = unit_temp_path("matrix");
	FILE *out = fopen(path, "w");
	struct catalog_file *file;
	struct tensor *tensor;

	ck_assert_ptr_nonnull(out);
	for (uint32_t shard = 0; shard < SHARDS; shard++) {
		for (uint32_t row = 0; row < ROWS; row++) {
			uint32_t values[SHARD_COLUMNS];

			for (uint32_t i = 0; i < SHARD_COLUMNS; i++)
				values[i] = row * COLUMNS + shard * SHARD_COLUMNS + i;
			fwrite(values, sizeof(values), 1, out);
		}
	}
	ck_assert_int_eq(fclose(out), 0);
	assert_ok(catalog_new(path, NULL, &catalog, &err));
	catalog->format = "dcp";
	assert_ok(catalog_add_file(catalog, path, FILE_DATA, &file, NULL, &err));
	assert_ok(catalog_add_tensor(catalog, path, "w", 1, CKPTFS_U32, 2,
				     (int64_t[]){ ROWS, COLUMNS }, &tensor, &err));
	for (int64_t shard = 0; shard < SHARDS; shard++) {
		struct item item = { &file->store, shard * SIZE / SHARDS, SIZE / SHARDS, 0 };
		int64_t size[] = { ROWS - (shard == SHARDS - 1) * missing, SHARD_COLUMNS };
		struct chunk *chunk;

		assert_ok(catalog_add_chunk(catalog, tensor,
					    (int64_t[]){ 0, shard * SHARD_COLUMNS }, size, &item,
					    &chunk, &err));
		assert_ok(chunk_place(tensor, chunk, item.store, item.offset, item.length, NULL, 0,
				      &err));
	}
	assert_ok(catalog_seal(catalog, NULL, &err));
	assert_ok(engine_new(NULL, 0, &engine, &err));
	assert_ok(view_box(catalog, tensor, NULL, &view, &err));
	assert_ok(view_stream_new(view, engine, KEEP_NOTHING, &stream, &err));
}

/* Returns how many bytes the engine fetched for the stream. */
static uint64_t close_matrix(void)
{
	uint64_t delivered;

	view_stream_free(stream);
	delivered = engine->tally.delivered;
	ck_assert_uint_eq(pool_status(engine->pool, 0).slots_in_use, 0);
	view_free(view);
	engine_free(engine);
	unlink(catalog->path);
	catalog_free(catalog);
	return delivered;
}

static int compare_parts(void *arg, const struct iovec *parts, int count)
{
	uint64_t *at = arg;

	for (int i = 0; i < count; i++)
		for (size_t j = 0; j < parts[i].iov_len; j++, ++*at)
			if (((uint8_t *)parts[i].iov_base)[j] != (uint8_t)(*at / 4 >> *at % 4 * 8))
				ck_abort_msg("wrong byte at %" PRIu64, *at);
	return 0;
}

static int read_range(uint64_t offset, uint64_t length, struct ckptfs_error *error)
{
	uint64_t at = offset;

	TRY(view_stream_read(stream, offset, length, compare_parts, &at, error));
	ck_assert_uint_eq(at, MAX(offset, MIN(offset + length, SIZE)));
	return 0;
}

static bool reads_ahead(void)
{
	return pool_status(engine->pool, 0).slots_in_use;
}

START_TEST(sequential_reads_fetch_each_byte_once)
{
	const uint64_t step = 128 * KIB + 3;

	open_matrix(0);
	for (uint64_t pair = 0; pair * 2 * step < SIZE; pair++) {
		bool swapped = pair % 3 == 2;

		assert_ok(read_range((2 * pair + swapped) * step, step, &err));
		assert_ok(read_range((2 * pair + !swapped) * step, step, &err));
		if (pair == 50)
			ck_assert(reads_ahead());
	}
	ck_assert(!reads_ahead());
	ck_assert_uint_eq(close_matrix(), SIZE);
}
END_TEST

START_TEST(slices_and_strides_fetch_nothing_more)
{
	uint64_t asked = 0;

	open_matrix(0);
	for (uint64_t at = 0; at < MIB + 256 * KIB; at += 128 * KIB, asked += 128 * KIB)
		assert_ok(read_range(at, 128 * KIB, &err));
	for (uint64_t at = 2 * MIB; at < 20 * MIB; at += 128 * KIB, asked += 96 * KIB)
		assert_ok(read_range(at, 96 * KIB, &err));
	for (uint64_t at = 40 * MIB; at; at -= 8 * MIB)
		for (uint64_t i = 0; i < 4; i++, asked += MIB)
			assert_ok(read_range(at + i * MIB, MIB, &err));
	ck_assert_uint_eq(close_matrix(), asked);
}
END_TEST

START_TEST(a_fault_surfaces_where_it_lies)
{
	const uint64_t hole = (uint64_t)(ROWS - 3000) * COLUMNS * 4, step = 100 * COLUMNS * 4;
	CLEANUP(buf_free) struct buf text = { 0 };

	open_matrix(3000);
	for (uint64_t at = 0; at < hole; at += step)
		assert_ok(read_range(at, step, &err));
	assert_fails(read_range(hole, step, &err), EBADMSG, "tensor 'w'");
	assert_ok(summary_print(engine, catalog, 0, &text, &err));
	ck_assert_ptr_nonnull(strstr(text.data, "1 tensor (1 incomplete)"));
	ck_assert_ptr_nonnull(strstr(text.data, "4  incomplete\n"));
	manifest_print(catalog, &text);
	ck_assert_ptr_nonnull(strstr(text.data, "\"incomplete\": true"));
	assert_fails(view_safetensors(catalog, &catalog->tensors, &(struct view_folder){ 0 }, &err),
		     EBADMSG, "tensor 'w': incomplete");
	close_matrix();
}
END_TEST

START_TEST(an_idle_stream_gives_back_its_slots)
{
	uint64_t before = now_ns();

	open_matrix(0);
	assert_ok(read_range(0, SLOT_SIZE, &err));
	view_stream_rest(stream, before);
	ck_assert(reads_ahead());
	while (reads_ahead()) {
		view_stream_rest(stream, now_ns());
		usleep(1000);
	}
	assert_ok(read_range(SLOT_SIZE, SLOT_SIZE, &err));
	ck_assert(reads_ahead());
	close_matrix();
}
END_TEST

static _Atomic uint64_t shared_position;

static void *read_wildly(void *arg)
{
	uint64_t *seed = arg;

	for (int i = 0; i < 120; i++) {
		uint64_t length = unit_random(seed, unit_random(seed, 10) ? MIB : SLOT_SIZE + 1);
		uint64_t choice = unit_random(seed, 60);
		uint64_t offset = choice ? atomic_fetch_add(&shared_position, length) % SIZE :
					   unit_random(seed, SIZE + MIB);
		struct ckptfs_error error;

		if (choice == 1)
			view_stream_rest(stream, now_ns());
		ck_assert_int_eq(read_range(offset, length, &error), 0);
	}
	return NULL;
}

START_TEST(threads_share_a_stream)
{
	uint64_t seeds[] = { 1, 2, 3, 4 };
	pthread_t threads[COUNT_OF(seeds)];

	open_matrix(0);
	for (size_t i = 0; i < COUNT_OF(seeds); i++)
		ck_assert_int_eq(thread_start(&threads[i], read_wildly, &seeds[i]), 0);
	for (size_t i = 0; i < COUNT_OF(seeds); i++)
		pthread_join(threads[i], NULL);
	close_matrix();
}
END_TEST

static struct tensor *add_name(const char *name, size_t len)
{
	struct tensor *tensor = catalog_tensor(catalog, name, len);

	if (!tensor)
		assert_ok(catalog_add_tensor(catalog, "test", name, len, CKPTFS_U8, 1,
					     &(int64_t){ 0 }, &tensor, &err));
	return tensor;
}

START_TEST(any_name_has_one_file_name)
{
	static const char alphabet[] = "%~./2Ea\n\xc3\xa9\xc2\x85\xff"; /* and a NUL */
	uint64_t seed = 1;

	assert_ok(catalog_new("test", NULL, &catalog, &err));
	ck_assert_str_eq(tensor_file_name(add_name("", 0)).text, "%~0");
	ck_assert_str_eq(tensor_file_name(add_name("..", 2)).text, "%2E%2E");
	ck_assert_str_eq(tensor_file_name(add_name("a/%\0é\xff", 7)).text, "a%2F%25%00é%FF");
	for (const char *const *other =
		     (const char *const[]){ "", "%~00", "%~1", "%2e%2e", ".%2E", "%", "%2", NULL };
	     *other; other++)
		ck_assert_ptr_null(tensor_by_file_name(catalog, *other));
	for (int i = 0; i < 5000; i++) {
		char name[300];
		size_t len = unit_random(&seed, i % 2 ? 5 : sizeof(name));
		const struct tensor *tensor;
		struct entry_name file;

		for (size_t at = 0; at < len; at++)
			name[at] = alphabet[unit_random(&seed, sizeof(alphabet))];
		tensor = add_name(name, len);
		file = tensor_file_name(tensor);
		ck_assert(strlen(file.text) + strlen(".npy") <= NAME_MAX &&
			  !strchr(file.text, '/'));
		ck_assert(utf8_is_valid(file.text, strlen(file.text)));
		ck_assert_ptr_eq(tensor_by_file_name(catalog, file.text), tensor);
	}
	catalog_free(catalog);
}
END_TEST

UNIT_SUITE(view)
{
	tcase_add_test(tests, sequential_reads_fetch_each_byte_once);
	tcase_add_test(tests, slices_and_strides_fetch_nothing_more);
	tcase_add_test(tests, a_fault_surfaces_where_it_lies);
	tcase_add_test(tests, an_idle_stream_gives_back_its_slots);
	tcase_add_test(tests, threads_share_a_stream);
	tcase_add_test(tests, any_name_has_one_file_name);
}
