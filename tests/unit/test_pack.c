/* The writer's interface, and every flipped bit and truncation of a small pack. */
#include <fcntl.h>

#include "engine/transfer.h"
#include "format/format.h"
#include "unit.h"
#include "write/writer.h"

#define VALUES 600

static struct ckptfs_error err;
static uint16_t values[VALUES];

static struct ckptfs_source vector(const char *name, const void *data)
{
	static const int64_t shape[] = { VALUES };

	return (struct ckptfs_source){ name, strlen(name), CKPTFS_BF16, 1, shape, .data = data };
}

static struct ckptfs_writer *start_pack(const char *path, unsigned flags)
{
	struct ckptfs_source source = vector("w", values);
	struct ckptfs_writer *writer;
	uint64_t seed = 1;

	for (size_t i = 0; i < VALUES; i++)
		values[i] = 0x3c00 + unit_random(&seed, 0x200);
	assert_ok(ckptfs_writer_new(path, flags, NULL, &writer, &err));
	assert_ok(ckptfs_writer_add_tensor(writer, &source, &err));
	return writer;
}

/* Whether the pack reads. If it does, it must hold just what start_pack() put there. */
static bool reads(struct engine *engine, const char *path)
{
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;
	uint16_t found[VALUES] = { 0 };
	struct request request = { .address = (uintptr_t)found };

	if (format_open(path, NULL, NULL, &catalog, NULL) < 0)
		return false;
	request.tensor = catalog_tensor(catalog, "w", 1);
	ck_assert(request.tensor && catalog->tensors.count == 1 &&
		  request.tensor->dtype == CKPTFS_BF16 && request.tensor->ndim == 1 &&
		  request.tensor->shape[0] == VALUES);
	if (transfer_run(&(struct transfer){ engine, catalog, &request, .count = 1 }, NULL) < 0)
		return false;
	ck_assert(!memcmp(found, values, sizeof(values)));
	return true;
}

START_TEST(damage_never_gives_wrong_bytes)
{
	AUTO_FREE char *path = unit_temp_path("a.pack");
	CLEANUP(ckptfs_writer_freep)
	struct ckptfs_writer *writer = start_pack(path, _i ? CKPTFS_WRITE_COMPRESS : 0);
	CLEANUP(engine_freep) struct engine *engine = NULL;
	AUTO_CLOSE int fd = -1;
	uint8_t file[3 * IO_ALIGN];
	struct pack_frame frame;
	ssize_t size;

	assert_ok(ckptfs_writer_finish(writer, NULL, NULL, &err));
	assert_ok(engine_new(NULL, 0, &engine, &err));
	fd = open(path, O_RDWR);
	size = read(fd, file, sizeof(file));
	memcpy(&frame, file + 2 * IO_ALIGN, sizeof(frame));
	ck_assert(reads(engine, path));
	ck_assert_int_eq(pack_frame_length(&frame) < IO_ALIGN, _i);
	for (uint64_t at = 0; at < (uint64_t)size; at++) {
		bool padding = (at >= sizeof(struct pack_header) && at < IO_ALIGN) ||
			       (at >= IO_ALIGN + pack_frame_length(&frame) && at < 2 * IO_ALIGN);

		for (int bit = 0; bit < 8; bit++) {
			ck_assert(pwrite(fd, &(uint8_t){ file[at] ^ 1 << bit }, 1, at) == 1);
			ck_assert_int_eq(reads(engine, path), padding);
		}
		ck_assert(pwrite(fd, &file[at], 1, at) == 1);
	}
	while (size--) {
		ck_assert(!ftruncate(fd, size));
		ck_assert(!reads(engine, path));
	}
}
END_TEST

START_TEST(one_pointer_is_stored_once)
{
	AUTO_FREE char *path = unit_temp_path("a.pack");
	CLEANUP(ckptfs_writer_freep) struct ckptfs_writer *writer = start_pack(path, 0);
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;
	uint16_t copy[VALUES];
	struct ckptfs_source sources[] = { vector("tied", values), vector("copy", copy) };

	memcpy(copy, values, sizeof(copy));
	for (size_t i = 0; i < COUNT_OF(sources); i++)
		assert_ok(ckptfs_writer_add_tensor(writer, &sources[i], &err));
	assert_ok(ckptfs_writer_finish(writer, NULL, NULL, &err));
	assert_ok(format_open(path, NULL, NULL, &catalog, &err));
	ck_assert_uint_eq(catalog->tensors.items[1]->tied_to->index, 0);
	ck_assert_uint_eq(catalog->tensors.items[2]->tied_to->index, 2);
}
END_TEST

START_TEST(bad_requests_are_refused)
{
	AUTO_FREE char *path = unit_temp_path("a.pack");
	CLEANUP(ckptfs_writer_freep) struct ckptfs_writer *writer = start_pack(path, 0);
	struct ckptfs_source source = vector("w", values);

	assert_fails(ckptfs_writer_add_value(writer, "w", 1, "1", NULL, 0, &err), EINVAL,
		     "duplicate");
	assert_fails(ckptfs_writer_add_value(writer, "v", 1, NULL, NULL, 0, &err), EINVAL,
		     "neither");
	source.dtype = CKPTFS_F16;
	assert_fails(ckptfs_writer_add_tensor(writer, &source, &err), EINVAL, "disagree");
	source = vector("x", NULL);
	assert_fails(ckptfs_writer_add_tensor(writer, &source, &err), EINVAL, "NULL");
	source.data = values;
	source.start = (int64_t[]){ VALUES - 1 };
	assert_fails(ckptfs_writer_add_tensor(writer, &source, &err), EINVAL,
		     "both start and size");
	source.size = (int64_t[]){ 2 };
	assert_fails(ckptfs_writer_add_tensor(writer, &source, &err), EINVAL, "outside");
	source.size = (int64_t[]){ 1 };
	assert_ok(ckptfs_writer_add_tensor(writer, &source, &err));
	source.name = "w";
	if (_i == 2)
		source = vector("w", values);
	if (_i)
		assert_ok(ckptfs_writer_add_tensor(writer, &source, &err));
	assert_fails(ckptfs_writer_finish(writer, NULL, NULL, &err), EINVAL,
		     _i == 2 ? "added twice" :
		     _i	     ? "overlap" :
			       "do not cover");
	assert_fails(ckptfs_writer_finish(writer, NULL, NULL, &err), EINVAL, "has finished");
	ck_assert_int_eq(access(path, F_OK), -1);
}
END_TEST

static int note_progress(void *arg, uint64_t done, uint64_t total)
{
	*(bool *)arg = done == total && total == sizeof(values);
	return 0;
}

START_TEST(progress_reaches_the_total)
{
	AUTO_FREE char *path = unit_temp_path("a.pack");
	CLEANUP(ckptfs_writer_freep) struct ckptfs_writer *writer = start_pack(path, 0);
	bool reached = false;

	assert_ok(ckptfs_writer_finish(writer, note_progress, &reached, &err));
	ck_assert(reached);
}
END_TEST

START_TEST(an_empty_pack_opens)
{
	AUTO_FREE char *path = unit_temp_path("a.pack");
	CLEANUP(ckptfs_writer_freep) struct ckptfs_writer *writer = NULL;
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;

	assert_ok(ckptfs_writer_new(path, _i ? CKPTFS_WRITE_COMPRESS : 0, NULL, &writer, &err));
	assert_ok(ckptfs_writer_finish(writer, NULL, NULL, &err));
	assert_ok(format_open(path, NULL, NULL, &catalog, &err));
	ck_assert_uint_eq(catalog->tensors.count, 0);
}
END_TEST

UNIT_SUITE(pack)
{
	tcase_add_loop_test(tests, damage_never_gives_wrong_bytes, 0, 2);
	tcase_add_test(tests, one_pointer_is_stored_once);
	tcase_add_loop_test(tests, bad_requests_are_refused, 0, 3);
	tcase_add_test(tests, progress_reaches_the_total);
	tcase_add_loop_test(tests, an_empty_pack_opens, 0, 2);
}
