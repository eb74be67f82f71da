#include "engine/upload.h"

#include "sink/dma.h"
#include "sink/host.h"

#define CACHE_LINE 64

static struct lane *current(struct uploader *uploader)
{
	return &uploader->lanes[uploader->turn % COUNT_OF(uploader->lanes)];
}

static int queue_open(struct lane *lane, struct ckptfs_error *err)
{
	return TAKE(lane->open_for) ? gpu_stream_copy(lane->stream, GPU_UPLOAD, &lane->open, err) :
				      0;
}

static int wait_for(struct lane *lane, struct ckptfs_error *err)
{
	int rc = queue_open(lane, err);
	int waited = lane->stream ? gpu_stream_wait(lane->stream, rc < 0 ? NULL : err) : 0;

	lane->staged = 0;
	lane->block_in_flight = false;
	return rc < 0 ? rc : waited;
}

static void drop_block(struct uploader *uploader, struct lane *lane)
{
	pool_release(uploader->engine->pool, TAKE(lane->block));
}

int uploader_next(struct uploader *uploader, struct ckptfs_error *err)
{
	int rc;

	uploader->turn += !uploader->brief;
	rc = wait_for(current(uploader), err);
	drop_block(uploader, current(uploader));
	return rc;
}

void uploader_adopt(struct uploader *uploader, struct slot *block)
{
	current(uploader)->block = block;
}

static int aim(struct lane *lane, struct gpu *gpu, struct ckptfs_error *err)
{
	if (lane->stream && lane->gpu == gpu)
		return 0;
	TRY(wait_for(lane, err));
	gpu_stream_return(TAKE(lane->stream));
	lane->gpu = gpu;
	return gpu_stream_take(gpu, &lane->stream, err);
}

static void pin(struct uploader *uploader, struct slot *slot, struct gpu *gpu)
{
	if (!uploader->brief && !pool_pin(uploader->engine->pool, slot, gpu))
		uploader->tally->paths |= PATH_UNPINNED;
}

struct staging {
	struct lane *lane;
	const struct request *request;
	struct ckptfs_error *err;
};

static int queue_row(const struct staging *staging, uint64_t to, uint64_t from, uint64_t width)
{
	struct lane *lane = staging->lane;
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

/* Packs a part densely into the staging slot, in the destination's order, and uploads that. */
static int stage(void *arg, const struct copy *part)
{
	const struct staging *staging = arg;
	struct lane *lane = staging->lane;
	uint64_t bytes = copy_bytes(part), stride = part->to_size;
	struct copy in, out;

	if (lane->open_for != staging->request)
		lane->staged = round_up(lane->staged, CACHE_LINE);
	if (lane->staged + bytes > SLOT_SIZE)
		TRY(wait_for(lane, staging->err));
	copy_assign(&in, part);
	copy_assign(&out, part);
	in.to = out.from = (uintptr_t)slot_data(lane->staging) + lane->staged;
	for (int d = part->ndim - 1; d >= 0; d--) {
		in.dims[d].to = out.dims[d].from = stride;
		stride *= part->dims[d].count;
	}
	out.from_size = out.to_size = part->length ? part->length : part->to_size;
	lane->staged += bytes;
	host_copy(&in);
	copy_simplify(&out, BY_DESTINATION);
	if (out.ndim < 2 && copy_has_rows(&out))
		return queue_row(staging, out.to, out.from, bytes);
	return dma_copy(lane->stream, GPU_UPLOAD, &out, staging->err);
}

/*
 * Pinning a cached block pays only if the context outlives the load: unpinning a whole cache takes
 * longer than copying it through the staging slots.
 */
static bool is_worth_pinning(const struct engine *engine, const struct slot *block)
{
	return slot_is_pinned(block) || !slot_is_kept(block) || engine->flags & ENGINE_KEEP_GPU;
}

int uploader_stage(struct uploader *uploader, const struct request *request, struct copy *copy,
		   struct ckptfs_error *err)
{
	struct lane *lane = current(uploader);

	TRY(aim(lane, request->gpu, err));
	if (!lane->staging) {
		lane->staging =
			pool_borrow(uploader->engine->pool, gpu_numa_node(request->gpu), SLOT_SIZE);
		if (!lane->staging)
			return error_no_memory(err);
		pin(uploader, lane->staging, request->gpu);
	}
	copy_simplify(copy, BY_DESTINATION);
	return copy_split(copy, SLOT_SIZE, stage, &(struct staging){ lane, request, err });
}

int uploader_copy(struct uploader *uploader, const struct request *request, struct copy *copy,
		  struct ckptfs_error *err)
{
	struct lane *lane = current(uploader);

	copy_simplify(copy, BY_DESTINATION);
	if (!dma_is_efficient(copy) || !is_worth_pinning(uploader->engine, lane->block))
		return uploader_stage(uploader, request, copy, err);
	TRY(aim(lane, request->gpu, err));
	pin(uploader, lane->block, request->gpu);
	lane->block_in_flight = true;
	return dma_copy(lane->stream, GPU_UPLOAD, copy, err);
}

int uploader_flush(struct uploader *uploader, struct ckptfs_error *err)
{
	struct lane *lane = current(uploader);

	if (!lane->block_in_flight)
		drop_block(uploader, lane);
	TRY(queue_open(lane, err));
	return lane->stream ? gpu_stream_flush(lane->stream, err) : 0;
}

int uploader_finish(struct uploader *uploader, struct ckptfs_error *err)
{
	int rc = 0;

	for (size_t i = 0; i < COUNT_OF(uploader->lanes); i++) {
		int waited = uploader_next(uploader, rc < 0 ? NULL : err);
		struct lane *lane = current(uploader);

		gpu_stream_return(TAKE(lane->stream));
		pool_release(uploader->engine->pool, TAKE(lane->staging));
		rc = rc < 0 ? rc : waited;
	}
	return rc;
}
