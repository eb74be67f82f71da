#include "engine/fingerprint.h"

#include "format/pack/stored.h"
#include "gpu/kernels.h"
#include "plan/copy.h"

#define REGION_SIZE MIB /* the work of a block of threads, or of a worker at a time */
#define SLOT_REGIONS (SLOT_SIZE / sizeof(struct gpu_region))

/* Gathers the regions of one place, host or GPU, in a slot, and sums them up when that is full. */
struct gathering {
	struct engine *engine;
	struct gpu *gpu;
	struct slot *slot;
	struct gpu_region *regions;
	uint64_t **owners; /* the sum that each region adds to */
	size_t count;
	uint64_t bytes;
	uint64_t *sum; /* of the request at hand */
	struct ckptfs_error *err;
};

static void gathering_free(struct gathering *gathering)
{
	pool_release(gathering->engine->pool, gathering->slot);
	free(gathering->owners);
}

static int sum_on_host(void *arg, size_t index, struct ckptfs_error *err)
{
	struct gpu_region *region = (struct gpu_region *)arg + index;

	(void)err;
	for (uint64_t row = 0, at = region->address; row < region->rows; row++, at += region->pitch)
		region->sum += pack_checksum(as_pointer(at),
					     (size_t)region->cells * region->cell_size, at);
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
				sum_on_host, gathering->regions, NULL, gathering->err));
	for (size_t i = 0; i < gathering->count; i++)
		*gathering->owners[i] += gathering->regions[i].sum;
	gathering->count = gathering->bytes = 0;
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

		if (gathering->count == SLOT_REGIONS)
			TRY(sum_up(gathering));
		gathering->owners[gathering->count] = gathering->sum;
		gathering->regions[gathering->count++] =
			(struct gpu_region){ at.to,	rows.to, rows.count, width / cell_size,
					     cell_size, 0 };
		gathering->bytes += rows.count * width;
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

int fingerprint_requests(struct engine *engine, const struct request *requests, size_t count,
			 uint64_t *sums, struct ckptfs_error *err)
{
	CLEANUP(gathering_free) struct gathering gathering = { .engine = engine, .err = err };

	if (!count)
		return 0;
	gathering.slot = pool_borrow(engine->pool, -1, IO_ALIGN);
	gathering.owners = malloc(SLOT_REGIONS * sizeof(*gathering.owners));
	if (!gathering.slot || !gathering.owners)
		return error_no_memory(err);
	gathering.regions = (struct gpu_region *)slot_data(gathering.slot);
	for (size_t i = 0; i < count; i++) {
		struct gpu *gpu = requests[i].gpu;
		struct copy copy;

		sums[i] = 0;
		if (gpu && !(gpu_has_kernels(gpu) && pool_pin(engine->pool, gathering.slot, gpu)))
			continue;
		if (gpu != gathering.gpu)
			TRY(sum_up(&gathering));
		gathering.gpu = gpu;
		gathering.sum = &sums[i];
		describe(&requests[i], &copy);
		TRY(copy_split(&copy, REGION_SIZE, gather, &gathering));
	}
	return sum_up(&gathering);
}
