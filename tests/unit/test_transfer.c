/* Holds the planner and the engine to a reference that works element by element. */
#include <fcntl.h>

#include "catalog/build.h"
#include "engine/transfer.h"
#include "unit.h"

#define GUARD 0xa5
#define GUARD_BYTES 64

static struct ckptfs_error err;

/*
 * A tensor in a file, cut at random and stored in random layouts, beside its true bytes. Boxes here
 * count cells.
 */
struct sample {
	uint64_t seed;
	bool exotic; /* may have F4 or F6, fix-ups, and strides that are zero or overlap */
	char *path;
	struct catalog *catalog;
	struct tensor *tensor;
	struct box shape;
	enum ckptfs_dtype dtype;
	size_t cell;
	uint8_t *truth; /* row-major */
	struct buf file;
	ARRAY(struct stored) chunks;
};

struct stored {
	struct box box;
	uint64_t offset;
	int64_t strides[CKPTFS_MAX_DIMS];
	uint8_t fixups;
};

static int64_t pick(struct sample *sample, int64_t bound)
{
	return (int64_t)unit_random(&sample->seed, (uint64_t)bound);
}

static void *fill_at_random(struct sample *sample, void *bytes, size_t size)
{
	for (size_t i = 0; i < size; i += sizeof(uint64_t))
		memcpy((char *)bytes + i, &(uint64_t){ unit_random(&sample->seed, 0) },
		       MIN(sizeof(uint64_t), size - i));
	return bytes;
}

static struct box in_values(const struct sample *sample, struct box box)
{
	if (box.ndim) {
		box.start[box.ndim - 1] *= dtypes[sample->dtype].cell_values;
		box.size[box.ndim - 1] *= dtypes[sample->dtype].cell_values;
	}
	return box;
}

/* Strides in a random order of the dimensions, some with gaps. Returns the bytes that they span. */
static size_t random_strides(struct sample *sample, const struct box *box, size_t cell,
			     int64_t *strides)
{
	int order[CKPTFS_MAX_DIMS] = { 0 };
	bool shuffle = pick(sample, 2);
	int64_t stride = (int64_t)cell;

	for (int d = 0; d < box->ndim; d++) {
		int other = shuffle ? (int)pick(sample, d + 1) : d;

		order[d] = order[other];
		order[other] = d;
	}
	for (int i = box->ndim - 1; i >= 0; i--) {
		stride += pick(sample, 5) ? 0 : pick(sample, 3) * (int64_t)cell;
		strides[order[i]] = stride;
		stride *= MAX(box->size[order[i]], 1);
	}
	return (size_t)stride;
}

/* Of the box's element `i`: its offset under `strides`, and its number in the whole tensor. */
static size_t place_of(const struct sample *sample, const struct box *box, const int64_t *strides,
		       uint64_t i, size_t *number)
{
	size_t offset = 0, scale = 1;

	*number = 0;
	for (int d = box->ndim - 1; d >= 0; d--) {
		size_t index = i % (uint64_t)box->size[d];

		offset += index * (size_t)strides[d];
		*number += (index + (size_t)box->start[d]) * scale;
		scale *= (size_t)sample->shape.size[d];
		i /= (uint64_t)box->size[d];
	}
	return offset;
}

/* Cuts each half anew, so the chunks form no grid. Some are empty. */
static void store(struct sample *sample, struct box box, int depth)
{
	uint8_t dtype = (uint8_t)sample->dtype;
	struct stored *stored;
	size_t size, number;
	char *bytes;

	if (box.ndim && depth && pick(sample, 6)) {
		int d = (int)pick(sample, box.ndim);
		struct box rest = box;

		box.size[d] = pick(sample, box.size[d] + 1);
		rest.start[d] += box.size[d];
		rest.size[d] -= box.size[d];
		store(sample, rest, depth - 1);
		store(sample, box, depth - 1);
		return;
	}
	stored = ARRAY_PUSH(&sample->chunks);
	stored->box = box;
	size = random_strides(sample, &box, sample->cell, stored->strides);
	for (int d = 0; sample->exotic && d < box.ndim; d++)
		if (!pick(sample, 6)) /* as after expand() or unfold() */
			stored->strides[d] = pick(sample, 2) * pick(sample, stored->strides[d]);
	if (sample->exotic && dtypes[sample->dtype].cell_values == 1 && !pick(sample, 3))
		stored->fixups = (uint8_t)pick(sample, 2 * FIXUP_CONJUGATE);
	stored->offset = sample->file.len;
	size += (size_t)pick(sample, 100); /* so that the next is not aligned */
	bytes = fill_at_random(sample, buf_extend(&sample->file, size), size);
	for (uint64_t i = 0; i < box_volume(box.ndim, box.size); i++) {
		size_t offset = place_of(sample, &box, stored->strides, i, &number);

		if (stored->fixups)
			convert((struct conversion){ dtype, dtype, dtype, stored->fixups },
				sample->truth + number * sample->cell, bytes + offset, 1);
		else
			memcpy(sample->truth + number * sample->cell, bytes + offset, sample->cell);
	}
}

/* With `skipped`, that stored chunk is left out of the catalog. */
static void open_sample(struct sample *sample, const struct stored *skipped)
{
	struct box shape = in_values(sample, sample->shape);
	struct catalog_file *file;

	catalog_free(sample->catalog);
	assert_ok(catalog_new(sample->path, NULL, &sample->catalog, &err));
	assert_ok(catalog_add_file(sample->catalog, sample->path, FILE_DATA, &file, NULL, &err));
	assert_ok(catalog_add_tensor(sample->catalog, "", "t", 1, sample->dtype, shape.ndim,
				     shape.size, &sample->tensor, &err));
	for (size_t i = 0; i < sample->chunks.count; i++) {
		const struct stored *stored = &sample->chunks.items[i];
		struct box box = in_values(sample, stored->box);
		struct chunk *chunk = NULL;

		if (stored != skipped)
			assert_ok(catalog_add_chunk(
				sample->catalog, sample->tensor, box.start, box.size,
				&(struct item){ .store = &file->store }, &chunk, &err));
		if (chunk)
			assert_ok(chunk_place(sample->tensor, chunk, &file->store, stored->offset,
					      UINT64_MAX, stored->strides, stored->fixups, &err));
	}
	assert_ok(catalog_seal(sample->catalog, NULL, &err));
}

/* A tensor of about `bytes` bytes. */
static void make_sample(struct sample *sample, uint64_t seed, int ndim, size_t bytes, bool exotic)
{
	static const enum ckptfs_dtype kinds[] = { CKPTFS_U8,  CKPTFS_BF16,   CKPTFS_F32,
						   CKPTFS_I64, CKPTFS_C128,   CKPTFS_F16,
						   CKPTFS_F64, CKPTFS_C32,    CKPTFS_F8_E4M3,
						   CKPTFS_F4,  CKPTFS_F6_E2M3 };
	AUTO_CLOSE int fd = -1;
	int64_t left;

	*sample = (struct sample){
		.seed = seed, .exotic = exotic, .path = unit_temp_path("tensor"), .shape.ndim = ndim
	};
	/* A scalar cannot be of the last two. */
	sample->dtype = kinds[pick(sample, (int64_t)COUNT_OF(kinds) - (exotic && ndim ? 0 : 2))];
	sample->cell = dtypes[sample->dtype].cell_size;
	left = (int64_t)(bytes / sample->cell);
	for (int d = ndim - 1; d >= 0; d--) {
		int64_t bits = (64 - __builtin_clzll((uint64_t)left | 1)) / (d + 1) + 1;

		sample->shape.size[d] = d ? 1 + pick(sample, (int64_t)1 << bits) : MAX(left, 1);
		left /= sample->shape.size[d];
	}
	sample->truth = malloc(box_volume(ndim, sample->shape.size) * sample->cell);
	store(sample, sample->shape, (int)pick(sample, 8));
	fd = open(sample->path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
	ck_assert_int_eq(write(fd, sample->file.data, sample->file.len), sample->file.len);
	open_sample(sample, NULL);
}

static void sample_free(struct sample *sample)
{
	unlink(sample->path);
	catalog_free(sample->catalog);
	buf_free(&sample->file);
	free(sample->chunks.items);
	free(sample->truth);
	free(sample->path);
}

/* A request, with its destination and what that must hold afterwards, gaps and guards included. */
struct wish {
	struct box box, values;
	int64_t strides[CKPTFS_MAX_DIMS];
	uint8_t *got, *expected;
	size_t size;
};

/* Half of the time, another dtype that the tensor can be cast or widened to. */
static enum ckptfs_dtype pick_cast(struct sample *sample)
{
	for (int tries = pick(sample, 2) ? 20 : 0; tries; tries--) {
		enum ckptfs_dtype dtype = (enum ckptfs_dtype)pick(sample, DTYPE_COUNT);

		if (dtype != sample->dtype && convert_supported(sample->dtype, dtype))
			return dtype;
	}
	return sample->dtype;
}

static struct request make_wish(struct sample *sample, struct wish *wish)
{
	struct request request = { .tensor = sample->tensor,
				   .start = wish->values.start,
				   .size = wish->values.size,
				   .dtype = pick_cast(sample) };
	struct conversion how = { (uint8_t)sample->dtype, (uint8_t)sample->dtype,
				  (uint8_t)request.dtype, 0 };
	size_t cell = dtype_bytes(request.dtype, dtypes[sample->dtype].cell_values);
	uint64_t all = box_volume(sample->shape.ndim, sample->shape.size);
	AUTO_FREE uint8_t *truth = malloc(all * cell);
	struct box *box = &wish->box;
	uint64_t volume, bytes;
	size_t number;

	convert(how, truth, sample->truth, all);
	*box = sample->shape;
	for (int d = 0; d < box->ndim; d++) {
		if (pick(sample, 2))
			continue;
		box->start[d] = pick(sample, box->size[d]);
		box->size[d] =
			pick(sample, 20) ? 1 + pick(sample, box->size[d] - box->start[d]) : 0;
	}
	volume = box_volume(box->ndim, box->size);
	bytes = volume * cell;
	wish->values = in_values(sample, *box);
	for (int d = 0; d < box->ndim; d++)
		wish->strides[d] =
			(int64_t)(cell * box_volume(box->ndim - d - 1, box->size + d + 1));
	if (cell == dtypes[request.dtype].cell_size && pick(sample, 2)) {
		bytes = random_strides(sample, box, cell, wish->strides);
		request.strides = wish->strides;
	} else if (bytes && pick(sample, 2)) {
		request.skip = (uint64_t)pick(sample, (int64_t)bytes);
		request.length = 1 + (uint64_t)pick(sample, (int64_t)(bytes - request.skip));
	}
	wish->size = bytes + 2 * GUARD_BYTES;
	wish->got = memset(malloc(wish->size), GUARD, wish->size);
	wish->expected = memset(malloc(wish->size), GUARD, wish->size);
	for (uint64_t i = 0; i < volume; i++) {
		size_t offset = place_of(sample, box, wish->strides, i, &number);

		memcpy(wish->expected + GUARD_BYTES + offset, truth + number * cell, cell);
	}
	if (request.length) {
		memset(wish->expected + GUARD_BYTES, GUARD, request.skip);
		memset(wish->expected + GUARD_BYTES + request.skip + request.length, GUARD,
		       bytes - request.skip - request.length);
	}
	request.address = (uintptr_t)wish->got + GUARD_BYTES + request.skip;
	return request;
}

static void check_wishes(struct sample *sample, struct engine *engine, uint64_t seed)
{
	struct wish wishes[3];
	struct request requests[COUNT_OF(wishes)];
	struct transfer transfer = { .engine = engine,
				     .catalog = sample->catalog,
				     .requests = requests,
				     .count = COUNT_OF(wishes),
				     .keep = KEEP_CACHED };

	for (size_t i = 0; i < COUNT_OF(wishes); i++)
		requests[i] = make_wish(sample, &wishes[i]);
	assert_ok(transfer_run(&transfer, &err));
	for (size_t i = 0; i < COUNT_OF(wishes); i++) {
		ck_assert_msg(!memcmp(wishes[i].got, wishes[i].expected, wishes[i].size),
			      "seed %" PRIu64 ", request %zu: wrong bytes", seed, i);
		free(wishes[i].got);
		free(wishes[i].expected);
	}
	ck_assert_uint_eq(pool_status(engine->pool, 0).slots_in_use, 0);
}

/* Leaves a random part of the file in the page cache. */
static void cool_down(struct sample *sample)
{
	AUTO_CLOSE int fd = open(sample->path, O_RDONLY | O_CLOEXEC);

	fdatasync(fd);
	posix_fadvise(fd, pick(sample, (int64_t)sample->file.len), pick(sample, 3 * MIB),
		      POSIX_FADV_DONTNEED);
}

static const struct {
	struct engine_settings settings;
	unsigned flags;
} setups[] = {
	{ { .io = IO_AUTO }, 0 },
	{ { .io = IO_AUTO, .cache_given = true, .cache = 2 * SLOT_SIZE }, ENGINE_DAEMON },
	{ { .io = IO_DIRECT, .request_size = 64 * KIB, .queue_depth = 3 }, 0 },
	{ { .io = IO_DIRECT, .queue_depth = 1, .threads = 2 }, ENGINE_DAEMON },
};

START_TEST(small_tensors_match_the_reference)
{
	CLEANUP(engine_freep) struct engine *engine = NULL;

	assert_ok(engine_new(&setups[_i].settings, setups[_i].flags, &engine, &err));
	for (uint64_t seed = 1000 * (uint64_t)_i; seed < 1000 * (uint64_t)_i + 300; seed++) {
		CLEANUP(sample_free) struct sample sample;

		make_sample(&sample, seed, (int)(seed % 6), (size_t)16 << seed % 13, true);
		/* Files that come and go within a clock tick may look like one another. */
		pool_evict(engine->pool, 0);
		check_wishes(&sample, engine, seed);
	}
}
END_TEST

START_TEST(tensors_of_several_blocks_match_the_reference)
{
	CLEANUP(engine_freep) struct engine *engine = NULL;

	assert_ok(engine_new(&setups[_i].settings, setups[_i].flags, &engine, &err));
	for (uint64_t seed = 10 * (uint64_t)_i; seed < 10 * (uint64_t)_i + 4; seed++) {
		CLEANUP(sample_free) struct sample sample;

		make_sample(&sample, seed, (int)(1 + seed % 4), 9 * MIB, seed % 2);
		for (int round = 0; round < 2; round++) {
			cool_down(&sample);
			check_wishes(&sample, engine, seed);
		}
	}
}
END_TEST

START_TEST(cached_tensors_of_several_strips_match_the_reference)
{
	CLEANUP(engine_freep) struct engine *engine = NULL;

	assert_ok(engine_new(NULL, 0, &engine, &err));
	for (uint64_t seed = 0; seed < 120; seed++) {
		CLEANUP(sample_free) struct sample sample;

		make_sample(&sample, seed, (int)(1 + seed % 3), 700 * KIB, seed % 2);
		check_wishes(&sample, engine, seed);
	}
}
END_TEST

static int run_one(struct sample *sample, struct request request, struct tally *tally)
{
	CLEANUP(engine_freep) struct engine *engine = NULL;
	struct request twice[2];
	AUTO_FREE void *to = malloc(tensor_bytes(sample->tensor));

	request.tensor = sample->tensor;
	request.address = (uintptr_t)to;
	twice[0] = twice[1] = request;
	assert_ok(engine_new(&(struct engine_settings){ .io = IO_DIRECT }, 0, &engine, &err));
	return transfer_run(&(struct transfer){ .engine = engine,
						.catalog = sample->catalog,
						.requests = twice,
						.count = 2,
						.tally = tally },
			    &err);
}

START_TEST(a_hole_is_an_error_only_where_it_is)
{
	int tried = 0;

	for (uint64_t seed = 0; seed < 20; seed++) {
		CLEANUP(sample_free) struct sample sample;

		make_sample(&sample, seed, 2, 4000, false);
		for (size_t i = 0; i < MIN(sample.chunks.count - 1, 5); i++) {
			const struct stored *lost = &sample.chunks.items[i], *other = lost + 1;

			if (!box_volume(2, lost->box.size))
				continue;
			open_sample(&sample, lost);
			ck_assert(sample.tensor->has_holes);
			assert_fails(run_one(&sample, (struct request){ 0 }, NULL), EBADMSG,
				     "tensor 't': its chunks leave a hole");
			assert_ok(run_one(&sample,
					  (struct request){ .start = other->box.start,
							    .size = other->box.size },
					  NULL));
			tried++;
		}
	}
	ck_assert_int_gt(tried, 10);
}
END_TEST

START_TEST(a_slice_asked_twice_reads_its_own_pages_once)
{
	CLEANUP(sample_free) struct sample sample;
	struct tally tally = { 0 };

	make_sample(&sample, 3, 1, 12 * MIB, false);
	assert_ok(run_one(&sample, (struct request){ .skip = 5 * MIB + 1, .length = 100000 },
			  &tally));
	ck_assert_uint_eq(tally.delivered, 100000);
	ck_assert_uint_ge(tally.disk, 100000);
	ck_assert_uint_le(tally.disk,
			  3 * 100000 + 4 * IO_ALIGN); /* its stride is at most 3 cells */
}
END_TEST

/* Such a tensor has no boxes, only ranges. Those of F6 may cut a cell, here the one between blocks.
 */
START_TEST(rows_that_split_a_byte_are_read_by_range)
{
	CLEANUP(sample_free) struct sample sample;
	CLEANUP(engine_freep) struct engine *engine = NULL;
	const int64_t shape[] = { 2 * MIB, 3 };
	struct catalog_file *file;
	struct tensor *tensor;
	struct chunk *chunk;
	uint8_t got[10];

	make_sample(&sample, 3, 1, 5 * MIB, false);
	file = sample.catalog->files.items[0];
	assert_ok(catalog_add_tensor(sample.catalog, "", "r", 1, CKPTFS_F6_E3M2, 2, shape, &tensor,
				     &err));
	assert_ok(catalog_add_chunk(sample.catalog, tensor, NULL, NULL,
				    &(struct item){ .store = &file->store }, &chunk, &err));
	assert_ok(chunk_place(tensor, chunk, &file->store, 1, UINT64_MAX, NULL, 0, &err));
	assert_ok(engine_new(&setups[_i].settings, setups[_i].flags, &engine, &err));
	for (uint64_t i = 0; i < sizeof(got) * (sizeof(got) - 1); i++) {
		struct request request = { .tensor = tensor,
					   .skip = BLOCK_SIZE_BYTES - 8 + i % sizeof(got),
					   .length = 1 + i / sizeof(got),
					   .address = (uintptr_t)memset(got, GUARD, sizeof(got)) };

		assert_ok(transfer_run(&(struct transfer){ .engine = engine,
							   .catalog = sample.catalog,
							   .requests = &request,
							   .count = 1 },
				       &err));
		ck_assert_mem_eq(got, sample.file.data + 1 + request.skip, request.length);
		ck_assert_uint_eq(got[request.length], GUARD);
	}
	assert_fails(request_check(sample.catalog,
				   &(struct request){ .tensor = tensor,
						      .start = (int64_t[]){ 0, 0 },
						      .size = (int64_t[]){ 4, 3 } },
				   NULL, &err),
		     EINVAL, "splits a byte");
}
END_TEST

START_TEST(bad_requests_are_refused)
{
	CLEANUP(sample_free) struct sample sample;
	const int64_t zeros[] = { 0, 0 }, twos[] = { 2, 2 };

	make_sample(&sample, 1, 2, 100000, false);
	assert_fails(run_one(&sample, (struct request){ .start = twos, .size = sample.shape.size },
			     NULL),
		     EINVAL, "outside dimension 0");
	assert_fails(run_one(&sample, (struct request){ .strides = (int64_t[]){ -16, 16 } }, NULL),
		     EINVAL, "negative");
	assert_fails(
		run_one(&sample, (struct request){ .strides = (int64_t[]){ INT64_MAX, 16 } }, NULL),
		EINVAL, "too large");
	assert_fails(run_one(&sample,
			     (struct request){ .start = zeros,
					       .size = twos,
					       .strides = (int64_t[]){ 16, 16 } },
			     NULL),
		     EINVAL, "overlap");
	assert_fails(run_one(&sample, (struct request){ .strides = zeros }, NULL), EINVAL,
		     "overlap");
	assert_fails(run_one(&sample, (struct request){ .skip = UINT64_MAX, .length = 2 }, NULL),
		     EINVAL, "outside");
	assert_fails(run_one(&sample, (struct request){ .dtype = CKPTFS_I16 }, NULL), EINVAL,
		     "cannot cast");
	ck_assert_int_eq(err.request, 0);
}
END_TEST

START_TEST(a_changed_file_is_stale)
{
	CLEANUP(sample_free) struct sample sample;

	make_sample(&sample, 1, 2, 100000, false);
	ck_assert_int_eq(truncate(sample.path, 10), 0);
	assert_fails(run_one(&sample, (struct request){ 0 }, NULL), ESTALE, "changed after");
	ck_assert_int_eq(unlink(sample.path), 0);
	assert_fails(run_one(&sample, (struct request){ 0 }, NULL), ESTALE, "changed after");
}
END_TEST

UNIT_SUITE(transfer)
{
	tcase_add_loop_test(tests, small_tensors_match_the_reference, 0, COUNT_OF(setups));
	tcase_add_loop_test(tests, tensors_of_several_blocks_match_the_reference, 0,
			    COUNT_OF(setups));
	tcase_add_test(tests, cached_tensors_of_several_strips_match_the_reference);
	tcase_add_test(tests, a_hole_is_an_error_only_where_it_is);
	tcase_add_test(tests, a_slice_asked_twice_reads_its_own_pages_once);
	tcase_add_loop_test(tests, rows_that_split_a_byte_are_read_by_range, 0, COUNT_OF(setups));
	tcase_add_test(tests, bad_requests_are_refused);
	tcase_add_test(tests, a_changed_file_is_stale);
}
