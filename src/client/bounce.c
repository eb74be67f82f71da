/*
 * Fills memory that legacy IPC cannot export (VMM, memory pools). The daemon uploads into a small
 * exportable buffer, and this process copies on from there, which costs next to nothing on the
 * device. Several buffers take turns, so that the daemon is never between loads.
 */
#include "client/link.h"
#include "client/load.h"
#include "sink/dma.h"

#define BUFFERS 3
#define BUFFER_SIZE (128 * MIB)
#define MAX_PARTS 4096 /* in one filling of a buffer */
#define PART_ALIGN 256
#define ALLOCATION_UNIT (2 * MIB) /* a smaller one would share its IPC handle with other memory */

/* A box of one target, and its place in a buffer. */
struct part {
	size_t target;
	struct box box;
	uint64_t offset;
};

struct bounce {
	struct ckptfs_load *load;
	struct gpu *gpu;
	uint64_t buffer_size;
	pthread_mutex_t lock; /* over the position */
	size_t target;
	uint64_t values_taken; /* of that target */
	atomic_bool failed;
};

struct buffer {
	struct gpu *gpu;
	uint64_t address;
	struct ckptfs_ioc_buffer name;
	struct gpu_stream *stream;
	struct link *link;
	ARRAY(struct part) parts;
};

static void buffer_free(struct buffer *buffer)
{
	gpu_stream_return(buffer->stream);
	gpu_free(buffer->gpu, buffer->address);
	link_close(buffer->link);
	free(buffer->parts.items);
}

static bool is_due(const struct target *target, const struct gpu *gpu)
{
	return target->way == CKPTFS_WAY_BOUNCE && target->request.gpu == gpu;
}

/* Takes the next parts that fit in a buffer; none at the end. */
static int take_parts(struct bounce *bounce, struct buffer *buffer, struct ckptfs_error *err)
{
	const struct ckptfs_load *load = bounce->load;
	uint64_t used = 0;

	LOCKED(&bounce->lock);
	buffer->parts.count = 0;
	while (bounce->target < load->targets.count && !bounce->failed &&
	       used < bounce->buffer_size && buffer->parts.count < MAX_PARTS) {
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
		/* A tensor is cut only if no buffer could hold it, so that its rows are read once.
		 */
		if (used && target->size.bytes > bounce->buffer_size - used)
			break;
		part = ARRAY_PUSH(&buffer->parts);
		if (!part)
			return error_no_memory(err);
		fit = (bounce->buffer_size - used) / shape.cell_size *
		      dtypes[shape.dtype].cell_values;
		values = box_part(&shape.box, bounce->values_taken, fit, &part->box);
		part->target = bounce->target;
		part->offset = used;
		bounce->values_taken += values;
		used += round_up(dtype_bytes(shape.dtype, values), PART_ALIGN);
	}
	return 0;
}

/* The copy out of the buffer, where a part lies without gaps in its destination's order. */
static void describe_copy(const struct buffer *buffer, const struct target *target,
			  const struct part *part, struct copy *copy)
{
	const struct box *box = &part->box;
	struct request_shape shape;

	request_shape(&target->request, &shape);
	*copy = (struct copy){ .from = buffer->address + part->offset,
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

static int fill_buffer(const struct ckptfs_load *load, struct buffer *buffer,
		       struct ckptfs_error *err)
{
	for (size_t i = 0; i < buffer->parts.count; i++) {
		const struct part *part = &buffer->parts.items[i];
		const struct target *target = &load->targets.items[part->target];
		struct request request = target->request;
		int64_t strides[CKPTFS_MAX_DIMS];
		struct copy copy;

		describe_copy(buffer, target, part, &copy);
		for (int d = 0; d < copy.ndim; d++)
			strides[d] = (int64_t)copy.dims[d].from;
		request.start = part->box.start;
		request.size = part->box.size;
		request.strides = strides;
		buffer->name.offset = part->offset;
		TRY(link_add(buffer->link, &request, &buffer->name, part->target, err));
	}
	return link_run(buffer->link, err);
}

static int empty_buffer(const struct ckptfs_load *load, struct buffer *buffer,
			struct ckptfs_error *err)
{
	for (size_t i = 0; i < buffer->parts.count; i++) {
		const struct part *part = &buffer->parts.items[i];
		struct copy copy;

		describe_copy(buffer, &load->targets.items[part->target], part, &copy);
		TRY(dma_copy(buffer->stream, GPU_WITHIN, &copy, err));
	}
	return gpu_stream_wait(buffer->stream, err);
}

static int run_buffer(struct bounce *bounce, struct ckptfs_error *err)
{
	struct ckptfs_load *load = bounce->load;
	CLEANUP(buffer_free) struct buffer buffer = { .gpu = bounce->gpu };

	TRY(gpu_alloc(buffer.gpu, bounce->buffer_size, &buffer.address, err));
	TRY(gpu_export(buffer.gpu, buffer.address, &buffer.name, err));
	TRY(gpu_stream_take(buffer.gpu, &buffer.stream, err));
	TRY(link_open(load->ckpt->catalog, &load->task.progress, &load->tally, &buffer.link, err));
	for (;;) {
		TRY(take_parts(bounce, &buffer, err));
		if (!buffer.parts.count)
			return 0;
		TRY(fill_buffer(load, &buffer, err));
		TRY(empty_buffer(load, &buffer, err));
	}
}

static int buffer_step(void *arg, size_t index, struct ckptfs_error *err)
{
	struct bounce *bounce = arg;
	int rc = run_buffer(bounce, err);

	(void)index;
	if (rc < 0)
		bounce->failed = true;
	return rc;
}

static int bounce_to(struct ckptfs_load *load, struct gpu *gpu, struct ckptfs_error *err)
{
	struct bounce bounce = { .load = load, .gpu = gpu, .lock = PTHREAD_MUTEX_INITIALIZER };
	uint64_t bytes = 0;

	for (size_t i = 0; i < load->targets.count; i++)
		if (is_due(&load->targets.items[i], gpu))
			bytes += round_up(load->targets.items[i].size.bytes, PART_ALIGN);
	bounce.buffer_size = MIN(round_up(bytes, ALLOCATION_UNIT), BUFFER_SIZE);
	return workers_for(load->engine->workers, MIN(div_up(bytes, BUFFER_SIZE), BUFFERS), BUFFERS,
			   buffer_step, &bounce, NULL, err);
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

int load_by_bounce(struct ckptfs_load *load, struct ckptfs_error *err)
{
	for (struct gpu *gpu = next_gpu(load, -1); gpu; gpu = next_gpu(load, gpu_ordinal(gpu)))
		TRY(bounce_to(load, gpu, err));
	return 0;
}
