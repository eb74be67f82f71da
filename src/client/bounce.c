#include "client/bounce.h"

#include "sink/dma.h"

#define BUFFER_SHARE 8 /* of the load's bytes, within these bounds */
#define MIN_BUFFER (128 * MIB)
#define MAX_BUFFER GIB
#define ALLOCATION_UNIT (2 * MIB) /* a smaller one would share its IPC handle with other memory */
#define MAX_PARTS 16384		  /* in one filling */
#define PART_ALIGN 256

/* A box of one target, and its place in the buffer. */
struct part {
	size_t target;
	struct box box;
	uint64_t offset;
};

struct bounce {
	struct ckptfs_load *load;
	struct gpu *gpu;
	uint64_t address, size;
	struct ckptfs_ioc_buffer name;
	struct gpu_queue *queue;
	struct link *link;
	ARRAY(struct part) parts; /* of this filling */
	size_t target;		  /* the next to take parts of */
	uint64_t values_taken;	  /* of that target */
};

static void bounce_free(struct bounce *bounce)
{
	gpu_queue_return(bounce->queue);
	gpu_free(bounce->gpu, bounce->address);
	free(bounce->parts.items);
}

static bool is_due(const struct target *target, const struct gpu *gpu)
{
	return target->way == CKPTFS_WAY_BOUNCE && target->request.gpu == gpu;
}

/* Takes the next parts that fit in the buffer; none at the end. */
static int take_parts(struct bounce *bounce, struct ckptfs_error *err)
{
	const struct ckptfs_load *load = bounce->load;
	uint64_t used = 0;

	bounce->parts.count = 0;
	while (bounce->target < load->targets.count && used < bounce->size &&
	       bounce->parts.count < MAX_PARTS) {
		const struct target *target = &load->targets.items[bounce->target];
		struct request_shape shape;
		uint64_t values, fit;
		struct part *part;

		request_shape(&target->request, &shape);
		if (!is_due(target, bounce->gpu) ||
		    bounce->values_taken == box_volume(shape.box.ndim, shape.box.size)) {
			bounce->target++;
			bounce->values_taken = 0;
			continue;
		}
		/* Cut only what the buffer cannot hold, so that rows are read once. */
		if (used && target->size.bytes > bounce->size - used)
			break;
		part = ARRAY_PUSH(&bounce->parts);
		if (!part)
			return error_no_memory(err);
		fit = (bounce->size - used) / shape.cell_size * dtypes[shape.dtype].cell_values;
		values = box_part(&shape.box, bounce->values_taken, fit, &part->box);
		part->target = bounce->target;
		part->offset = used;
		bounce->values_taken += values;
		used += round_up(dtype_bytes(shape.dtype, values), PART_ALIGN);
	}
	return 0;
}

/* The copy out of the buffer, where a part lies without gaps in its destination's order. */
static void describe_copy(const struct bounce *bounce, const struct target *target,
			  const struct part *part, struct copy *copy)
{
	const struct box *box = &part->box;
	struct request_shape shape;

	request_shape(&target->request, &shape);
	*copy = (struct copy){ .from = bounce->address + part->offset,
			       .to = target->request.address,
			       .from_size = (uint8_t)shape.cell_size,
			       .to_size = (uint8_t)shape.cell_size,
			       .ndim = box->ndim };
	for (int d = 0; d < box->ndim; d++) {
		int64_t skipped =
			cells_along(shape.dtype, box->ndim, d, box->start[d] - shape.box.start[d]);

		copy->dims[d].count =
			(uint64_t)cells_along(shape.dtype, box->ndim, d, box->size[d]);
		copy->dims[d].to = (uint64_t)shape.strides[d];
		copy->to += (uint64_t)skipped * copy->dims[d].to;
	}
	for (int d = 0; d < box->ndim; d++) {
		copy->dims[d].from = shape.cell_size;
		for (int inner = 0; inner < box->ndim; inner++)
			if (copy->dims[inner].to < copy->dims[d].to)
				copy->dims[d].from *= copy->dims[inner].count;
	}
}

static int fill_buffer(struct bounce *bounce, struct ckptfs_error *err)
{
	for (size_t i = 0; i < bounce->parts.count; i++) {
		const struct part *part = &bounce->parts.items[i];
		const struct target *target = &bounce->load->targets.items[part->target];
		struct request request = target->request;
		int64_t strides[CKPTFS_MAX_DIMS];
		struct copy copy;

		describe_copy(bounce, target, part, &copy);
		for (int d = 0; d < copy.ndim; d++)
			strides[d] = (int64_t)copy.dims[d].from;
		request.start = part->box.start;
		request.size = part->box.size;
		request.strides = strides;
		bounce->name.offset = part->offset;
		TRY(link_add(bounce->link, &request, &bounce->name, part->target, err));
	}
	return link_run(bounce->link, 0, err);
}

static int empty_buffer(struct bounce *bounce, struct ckptfs_error *err)
{
	for (size_t i = 0; i < bounce->parts.count; i++) {
		const struct part *part = &bounce->parts.items[i];
		struct copy copy;

		describe_copy(bounce, &bounce->load->targets.items[part->target], part, &copy);
		TRY(dma_copy(bounce->queue, GPU_WITHIN, &copy, err));
	}
	return gpu_queue_wait(bounce->queue, err);
}

/* On a device that is nearly full, makes do with less. */
static int allocate_buffer(struct bounce *bounce, struct ckptfs_error *err)
{
	const struct ckptfs_load *load = bounce->load;
	uint64_t bytes = 0;

	for (size_t i = 0; i < load->targets.count; i++)
		if (is_due(&load->targets.items[i], bounce->gpu))
			bytes += round_up(load->targets.items[i].size.bytes, PART_ALIGN);
	for (bytes = MIN(MAX(bytes / BUFFER_SHARE, MIN(bytes, MIN_BUFFER)), MAX_BUFFER);;
	     bytes /= 2) {
		int rc;

		bounce->size = round_up(bytes, ALLOCATION_UNIT);
		rc = gpu_alloc(bounce->gpu, bounce->size, &bounce->address, err);
		if (rc == 0 || bytes <= MIN_BUFFER)
			return rc;
	}
}

static int bounce_to(struct ckptfs_load *load, struct link *link, struct gpu *gpu,
		     struct ckptfs_error *err)
{
	CLEANUP(bounce_free) struct bounce bounce = { .load = load, .link = link, .gpu = gpu };

	TRY(allocate_buffer(&bounce, err));
	TRY(gpu_export(gpu, bounce.address, &bounce.name, err));
	TRY(gpu_queue_take(gpu, &bounce.queue, err));
	for (;;) {
		TRY(take_parts(&bounce, err));
		if (!bounce.parts.count)
			return 0;
		TRY(fill_buffer(&bounce, err));
		TRY(empty_buffer(&bounce, err));
	}
}

/* The device with the lowest ordinal above `after` that has a target of ours, or NULL. */
static struct gpu *next_gpu(const struct ckptfs_load *load, int after)
{
	struct gpu *next = NULL;

	for (size_t i = 0; i < load->targets.count; i++) {
		struct gpu *gpu = load->targets.items[i].request.gpu;

		if (load->targets.items[i].way == CKPTFS_WAY_BOUNCE && gpu_ordinal(gpu) > after &&
		    (!next || gpu_ordinal(gpu) < gpu_ordinal(next)))
			next = gpu;
	}
	return next;
}

int load_by_bounce(struct ckptfs_load *load, struct link *link, struct ckptfs_error *err)
{
	for (struct gpu *gpu = next_gpu(load, -1); gpu; gpu = next_gpu(load, gpu_ordinal(gpu)))
		TRY(bounce_to(load, link, gpu, err));
	return 0;
}
