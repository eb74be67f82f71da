#include "engine/fingerprint.h"

#include "format/pack/frames.h"
#include "gpu/kernels.h"
#include "plan/plan.h"

#define REGION_SIZE MIB /* the work of a block of threads, or of a worker at a time */
#define SLOT_REGIONS (SLOT_SIZE / sizeof(struct gpu_region))

struct term {
	uint64_t *sum; /* that a region adds to */
	uint64_t seed; /* of its first row, on the host */
};

/* Gathers the regions of one place, host or GPU, in a slot, and sums them up when that is full. */
struct gathering {
	struct engine *engine;
	struct gpu *gpu;
	struct slot *slot;
	struct gpu_region *regions;
	struct term *terms;
	size_t count;
	uint64_t bytes;
	uint64_t *sum; /* of the request at hand */
	struct ckptfs_error *err;
};

static void gathering_free(struct gathering *gathering)
{
	pool_release(gathering->engine->pool, gathering->slot);
	free(gathering->terms);
}

static int sum_on_host(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct gathering *gathering = arg;
	struct gpu_region *region = &gathering->regions[index];

	(void)err;
	for (uint64_t row = 0, at = 0; row < region->rows; row++, at += region->pitch)
		region->sum += pack_checksum(as_pointer(region->address + at),
					     (size_t)region->cells * region->cell_size,
					     gathering->terms[index].seed + at);
	return 0;
}

static int sum_on_gpu(const struct gathering *gathering)
{
	struct gpu_queue *queue;
	int rc;

	TRY(gpu_queue_take(gathering->gpu, &queue, gathering->err));
	rc = gpu_queue_fingerprint(queue, gathering->regions, gathering->count, gathering->err);
	if (rc == 0)
		rc = gpu_queue_wait(queue, gathering->err);
	gpu_queue_return(queue);
	return rc;
}

static int sum_up(struct gathering *gathering)
{
	struct engine *engine = gathering->engine;

	if (!gathering->count)
		return 0;
	TRY(gathering->gpu ?
		    sum_on_gpu(gathering) :
		    workers_for(engine->workers, gathering->count,
				MIN(engine->cpus, div_up(gathering->bytes, 4 * REGION_SIZE)),
				sum_on_host, gathering, NULL, gathering->err));
	for (size_t i = 0; i < gathering->count; i++)
		*gathering->terms[i].sum += gathering->regions[i].sum;
	gathering->count = gathering->bytes = 0;
	return 0;
}

static int add_region(struct gathering *gathering, struct gpu_region region, uint64_t seed)
{
	if (gathering->count == SLOT_REGIONS)
		TRY(sum_up(gathering));
	gathering->terms[gathering->count] = (struct term){ gathering->sum, seed };
	gathering->regions[gathering->count++] = region;
	gathering->bytes += (uint64_t)region.rows * region.cells * region.cell_size;
	return 0;
}

static int gather(void *arg, const struct copy *part)
{
	struct gathering *gathering = arg;
	struct copy_walk at = { .to = part->to };
	struct copy_dim rows;
	struct copy rest;
	uint64_t width;

	copy_assign(&rest, part);
	copy_simplify(&rest, BY_DESTINATION);
	width = copy_take_row(&rest) * rest.to_size;
	rows = copy_take_dim(&rest, rest.ndim - 1);
	do {
		uint64_t places = sizeof(struct word128) | at.to | width | rows.to;
		uint32_t cell_size = places & -places;

		TRY(add_region(gathering,
			       (struct gpu_region){ at.to, rows.to, rows.count, width / cell_size,
						    cell_size, 0 },
			       at.to));
	} while (copy_step(&rest, &at));
	return 0;
}

/* The destination, as a copy onto itself. */
static void describe(const struct request *request, struct copy *copy)
{
	struct request_shape shape;
	const struct box *box = &shape.box;

	request_shape(request, &shape);
	*copy = (struct copy){ .to = request->address, .from_size = 1, .to_size = 1, .ndim = 1 };
	copy->dims[0] =
		(struct copy_dim){ dtype_bytes(shape.dtype, box_volume(box->ndim, box->size)), 1,
				   1 };
	if (!request->strides)
		return;
	copy->from_size = copy->to_size = (uint8_t)shape.cell_size;
	copy->ndim = box->ndim;
	for (int d = 0; d < box->ndim; d++)
		copy->dims[d] =
			(struct copy_dim){ cells_along(shape.dtype, box->ndim, d, box->size[d]),
					   shape.strides[d], shape.strides[d] };
	copy_simplify(copy, BY_DESTINATION);
}

/* `pack`, unless it is NULL, has just filled the `size` bytes at `to`, from `start` on. */
static int gather_frames(struct gathering *gathering, const struct pack *pack, uint64_t start,
			 uint64_t to, uint64_t size)
{
	for (uint64_t done = 0, length; done < size; done += length) {
		uint64_t number = (start + done) / FRAME_SIZE;
		const struct pack_frame *frame = pack ? pack_frame_at(pack, number) : NULL;

		length = MIN(size - done, FRAME_SIZE - (start + done) % FRAME_SIZE);
		if (frame && frame->codec == PACK_RAW && length == FRAME_SIZE &&
		    pack_frame_length(frame) == FRAME_SIZE)
			*gathering->sum += frame->checksum;
		else
			TRY(add_region(gathering,
				       (struct gpu_region){ to + done, 0, 1, length, 1, 0 },
				       number));
	}
	return 0;
}

/* Sets `*pack` if the request takes one stretch of its data as it lies, from `*start` on. */
static int find_stretch(const struct catalog *catalog, const struct request *request,
			const struct pack **pack, uint64_t *start, struct ckptfs_error *err)
{
	CLEANUP(plan_free) struct plan plan = { 0 };
	const struct piece *piece;
	struct copy copy;

	TRY(plan_build(&plan, catalog, request, 1, err));
	if (plan.pieces.count != 1)
		return 0;
	piece = plan.pieces.items;
	memcpy(&copy, piece->copy, piece->copy_size);
	if (copy.ndim == 1 && copy_has_rows(&copy) && conversion_is_copy(copy.how)) {
		*pack = piece->store->state;
		*start = piece->first;
	}
	return 0;
}

/* With a `catalog`, it first chooses how to sum. */
static int gather_request(struct gathering *gathering, const struct catalog *catalog,
			  const struct request *request, struct fingerprint *print)
{
	const struct pack *pack = NULL;
	struct copy copy;

	describe(request, &copy);
	if (catalog && !request->gpu && copy_bytes(&copy) >= FRAME_SIZE)
		TRY(find_stretch(catalog, request, &pack, &print->start, gathering->err));
	if (catalog)
		print->is_framed = pack;
	gathering->sum = &print->sum;
	if (print->is_framed && !request->gpu)
		return gather_frames(gathering, pack, print->start, copy.to, copy_bytes(&copy));
	return copy_split(&copy, REGION_SIZE, gather, gathering);
}

static int take_all(struct engine *engine, const struct catalog *catalog,
		    const struct request *requests, size_t count, struct fingerprint *prints,
		    struct ckptfs_error *err)
{
	CLEANUP(gathering_free) struct gathering gathering = { .engine = engine, .err = err };

	if (!count)
		return 0;
	gathering.slot = pool_borrow(engine->pool, -1, IO_ALIGN);
	gathering.terms = malloc(SLOT_REGIONS * sizeof(*gathering.terms));
	if (!gathering.slot || !gathering.terms)
		return error_no_memory(err);
	gathering.regions = (struct gpu_region *)slot_data(gathering.slot);
	for (size_t i = 0; i < count; i++) {
		struct gpu *gpu = requests[i].gpu;

		prints[i].sum = 0;
		if (gpu && !(gpu_has_kernels(gpu) && pool_pin(engine->pool, gathering.slot, gpu)))
			continue;
		if (gpu != gathering.gpu)
			TRY(sum_up(&gathering));
		gathering.gpu = gpu;
		TRY(gather_request(&gathering, catalog, &requests[i], &prints[i]));
	}
	return sum_up(&gathering);
}

int fingerprints_take(struct engine *engine, const struct catalog *catalog,
		      const struct request *requests, size_t count, struct fingerprint *prints,
		      struct ckptfs_error *err)
{
	return take_all(engine, catalog, requests, count, prints, err);
}

int fingerprints_retake(struct engine *engine, const struct request *requests, size_t count,
			struct fingerprint *prints, struct ckptfs_error *err)
{
	return take_all(engine, NULL, requests, count, prints, err);
}
