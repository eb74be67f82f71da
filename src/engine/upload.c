#include "engine/upload.h"

#include "sink/dma.h"
#include "sink/host.h"

#define CACHE_LINE 64
/* Below this, a copy costs the driver more than it costs a kernel. */
#define SMALL_COPY (128 * KIB)

static struct lane *current(struct uploader *uploader)
{
	return &uploader->lanes[uploader->turn];
}

static int queue_open(struct lane *lane, struct ckptfs_error *err)
{
	return TAKE(lane->open_for) ? gpu_queue_copy(lane->queue, GPU_UPLOAD, &lane->open, err) : 0;
}

static int queue_waiting(struct lane *lane, struct ckptfs_error *err)
{
	int rc = queue_open(lane, err);
	int launched = kernel_flush(&lane->launch, lane->queue, rc < 0 ? NULL : err);

	return rc < 0 ? rc : launched;
}

static int start(struct lane *lane, struct ckptfs_error *err)
{
	TRY(queue_waiting(lane, err));
	return lane->queue ? gpu_queue_flush(lane->queue, err) : 0;
}

static int wait_for(struct lane *lane, struct ckptfs_error *err)
{
	int rc = queue_waiting(lane, err);
	int waited = lane->queue ? gpu_queue_wait(lane->queue, rc < 0 ? NULL : err) : 0;

	lane->staged = 0;
	return rc < 0 ? rc : waited;
}

int uploader_next(struct uploader *uploader, struct ckptfs_error *err)
{
	TRY(start(current(uploader), err));
	uploader->turn ^= !uploader->brief && !uploader->one_lane;
	TRY(wait_for(current(uploader), err));
	pool_release(uploader->engine->pool, TAKE(current(uploader)->block));
	return 0;
}

void uploader_adopt(struct uploader *uploader, struct slot *block)
{
	uploader->block = block;
}

static int aim(struct uploader *uploader, struct gpu *gpu, struct ckptfs_error *err)
{
	struct lane *lane = current(uploader);

	if (lane->queue && lane->gpu == gpu)
		return 0;
	TRY(wait_for(lane, err));
	gpu_queue_return(TAKE(lane->queue));
	lane->gpu = gpu;
	TRY(gpu_queue_take(gpu, &lane->queue, err));
	if (!uploader->brief)
		gpu_queue_batch(lane->queue);
	return 0;
}

static bool pin(struct uploader *uploader, struct slot *slot, struct gpu *gpu)
{
	if (uploader->brief)
		return false;
	if (pool_pin(uploader->engine->pool, slot, gpu))
		return true;
	uploader->tally->paths |= PATH_UNPINNED;
	return false;
}

bool uploader_pin_block(struct uploader *uploader, struct gpu *gpu)
{
	return pin(uploader, uploader->block, gpu);
}

static int need_staging(struct uploader *uploader, struct gpu *gpu, struct ckptfs_error *err)
{
	if (uploader->staging)
		return 0;
	uploader->staging = pool_borrow(uploader->engine->pool, gpu_numa_node(gpu),
					uploader->brief ? IO_ALIGN : SLOT_SIZE);
	if (!uploader->staging)
		return error_no_memory(err);
	pin(uploader, uploader->staging, gpu);
	return 0;
}

static uint8_t *lane_data(const struct uploader *uploader)
{
	return slot_data(uploader->staging) + uploader->turn * LANE_SIZE;
}

int uploader_take_lane(struct uploader *uploader, struct gpu *gpu, uint8_t **room,
		       struct ckptfs_error *err)
{
	TRY(need_staging(uploader, gpu, err));
	TRY(uploader_next(uploader, err));
	TRY(aim(uploader, gpu, err));
	current(uploader)->staged = LANE_SIZE;
	*room = lane_data(uploader);
	return slot_is_pinned(uploader->staging);
}

struct staging {
	struct uploader *uploader;
	const struct request *request;
	int (*fill)(void *arg, struct copy *part);
	void *arg;
	struct ckptfs_error *err;
};

static int queue_row(const struct staging *staging, uint64_t to, uint64_t from, uint64_t width)
{
	struct lane *lane = current(staging->uploader);
	struct gpu_rows *open = &lane->open;

	if (lane->open_for != staging->request || open->to + open->width != to ||
	    open->from + open->width != from) {
		TRY(queue_open(lane, staging->err));
		*open = (struct gpu_rows){ .to = to, .from = from, .height = 1 };
		lane->open_for = staging->request;
	}
	open->width += width;
	return 0;
}

/* Finds room for `bytes` in a lane that leads to the request's GPU, and makes that current. */
static int reserve(const struct staging *staging, uint64_t bytes, uint64_t *address)
{
	struct uploader *uploader = staging->uploader;
	struct lane *lane = current(uploader);

	if (lane->open_for != staging->request)
		lane->staged = round_up(lane->staged, CACHE_LINE);
	if (lane->staged + bytes > LANE_SIZE)
		TRY(uploader_next(uploader, staging->err));
	TRY(aim(uploader, staging->request->gpu, staging->err));
	lane = current(uploader);
	*address = (uintptr_t)lane_data(uploader) + lane->staged;
	lane->staged += bytes;
	return 0;
}

/* Packs a part densely into the staging slot, in the destination's order, and uploads that. */
static int stage(void *arg, const struct copy *part)
{
	const struct staging *staging = arg;
	uint64_t bytes = copy_bytes(part), stride = part->to_size;
	struct copy in, out;

	copy_assign(&in, part);
	copy_assign(&out, part);
	TRY(reserve(staging, bytes, &in.to));
	out.from = in.to;
	for (int d = part->ndim - 1; d >= 0; d--) {
		in.dims[d].to = out.dims[d].from = stride;
		stride *= part->dims[d].count;
	}
	out.from_size = out.to_size = part->length ? part->length : part->to_size;
	TRY(staging->fill(staging->arg, &in));
	copy_simplify(&out, BY_DESTINATION);
	if (out.ndim < 2 && copy_has_rows(&out))
		return queue_row(staging, out.to, out.from, bytes);
	return dma_copy(current(staging->uploader)->queue, GPU_UPLOAD, &out, staging->err);
}

int uploader_fill(struct uploader *uploader, const struct request *request, struct copy *copy,
		  int (*fill)(void *arg, struct copy *part), void *arg, struct ckptfs_error *err)
{
	TRY(need_staging(uploader, request->gpu, err));
	copy_simplify(copy, BY_DESTINATION);
	return copy_split(copy, LANE_SIZE, stage,
			  &(struct staging){ uploader, request, fill, arg, err });
}

static int fill_from_memory(void *unused, struct copy *part)
{
	(void)unused;
	host_copy(part);
	return 0;
}

int uploader_stage(struct uploader *uploader, const struct request *request, struct copy *copy,
		   struct ckptfs_error *err)
{
	return uploader_fill(uploader, request, copy, fill_from_memory, NULL, err);
}

/*
 * Pinning a cached block pays only if the context outlives the load: unpinning a whole cache takes
 * longer than copying it through the staging slots.
 */
static bool is_worth_pinning(const struct uploader *uploader, const struct slot *block)
{
	return slot_is_pinned(block) || !slot_is_kept(block) ||
	       uploader->engine->flags & ENGINE_KEEP_GPU;
}

int uploader_decode(struct uploader *uploader, const struct request *request,
		    const struct frame *frame, struct copy *copy, struct ckptfs_error *err)
{
	TRY(aim(uploader, request->gpu, err));
	uploader->block_in_flight = true;
	if (frame->coded && !(uploader->tally->paths & PATH_GPU_DECODED))
		uploader->tally->paths |= PATH_GPU_DECODED;
	return kernel_copy(&current(uploader)->launch, current(uploader)->queue, frame, copy, err);
}

/*
 * A kernel fetches all of a copy's source, gaps included. So it takes the copies that DMA is bad
 * at, unless the processor would send fewer bytes, as in a narrowing cast or a thin slice.
 */
static bool suits_kernel(const struct uploader *uploader, const struct request *request,
			 const struct copy *copy)
{
	uint64_t bytes = copy_bytes(copy);

	return !uploader->brief &&
	       ((bytes < SMALL_COPY && uploader->has_many_pieces) || !dma_is_efficient(copy)) &&
	       copy_source_span(copy) < bytes + bytes / 8 && kernel_can_copy(copy) &&
	       gpu_has_kernels(request->gpu);
}

bool uploader_leaves_untouched(const struct uploader *uploader, const struct request *request,
			       const struct copy *copy)
{
	return dma_is_efficient(copy) || suits_kernel(uploader, request, copy);
}

struct raw_frame {
	struct uploader *uploader;
	const struct request *request;
	struct frame frame;
	struct ckptfs_error *err;
};

static int launch_part(void *arg, const struct copy *clipped)
{
	const struct raw_frame *raw = arg;
	struct copy part;

	copy_assign(&part, clipped);
	part.from -= (uintptr_t)raw->frame.data;
	return uploader_decode(raw->uploader, raw->request, &raw->frame, &part, raw->err);
}

/* Takes the slot as raw frames. */
static int launch_copy(struct uploader *uploader, const struct request *request,
		       const struct copy *copy, struct ckptfs_error *err)
{
	uint64_t last = copy->from + copy_source_span(copy);

	for (uint64_t at = round_down(copy->from, FRAME_SIZE); at <= last; at += FRAME_SIZE)
		TRY(copy_clip(copy, at, at + FRAME_SIZE, launch_part,
			      &(struct raw_frame){ uploader,
						   request,
						   { as_pointer(at), FRAME_SIZE, .coded = false },
						   err }));
	return 0;
}

int uploader_copy(struct uploader *uploader, const struct request *request, struct copy *copy,
		  struct ckptfs_error *err)
{
	if (!is_worth_pinning(uploader, uploader->block))
		return uploader_stage(uploader, request, copy, err);
	if (suits_kernel(uploader, request, copy) && uploader_pin_block(uploader, request->gpu))
		return launch_copy(uploader, request, copy, err);
	copy_simplify(copy, BY_DESTINATION);
	if (!dma_is_efficient(copy))
		return uploader_stage(uploader, request, copy, err);
	TRY(aim(uploader, request->gpu, err));
	pin(uploader, uploader->block, request->gpu);
	uploader->block_in_flight = true;
	return dma_copy(current(uploader)->queue, GPU_UPLOAD, copy, err);
}

/* Lanes are waited for in turn, so the block's copies in the other lane end before it is let go. */
int uploader_flush(struct uploader *uploader, struct ckptfs_error *err)
{
	if (uploader->block_in_flight)
		current(uploader)->block = TAKE(uploader->block);
	uploader->block_in_flight = false;
	pool_release(uploader->engine->pool, TAKE(uploader->block));
	return start(current(uploader), err);
}

int uploader_finish(struct uploader *uploader, struct ckptfs_error *err)
{
	int rc = 0;

	for (size_t i = 0; i < COUNT_OF(uploader->lanes); i++) {
		struct lane *lane = &uploader->lanes[uploader->turn ^= 1];
		int waited = wait_for(lane, rc < 0 ? NULL : err);

		gpu_queue_return(TAKE(lane->queue));
		pool_release(uploader->engine->pool, TAKE(lane->block));
		rc = rc < 0 ? rc : waited;
	}
	pool_release(uploader->engine->pool, TAKE(uploader->block));
	pool_release(uploader->engine->pool, TAKE(uploader->staging));
	return rc;
}
