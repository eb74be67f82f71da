/*
 * Queues of copies and kernels. All of a device's copies go to one stream, so that the link takes
 * the oldest copy first: by then its bytes have left the cache of the core that wrote them, from
 * which DMA reads at less than half its speed. An event marks where each queue's copies end.
 */
#include "gpu/device.h"
#include "gpu/gpu.h"
#include "gpu/kernels.h"

#define SMALL_COPY (256 * KIB) /* below this, the call costs about as much as the copy */
#define MAX_HELD 256

/* A queue's work in one stream. */
struct track {
	CUstream stream;
	CUevent end;
	bool busy;     /* since the last wait */
	bool unmarked; /* it has work that `end` does not cover */
};

struct gpu_queue {
	struct gpu *gpu;
	struct track copies, kernels;
	bool batches;
	/* Small uploads that wait for company. */
	size_t held;
	CUdeviceptr to[MAX_HELD], from[MAX_HELD];
	size_t sizes[MAX_HELD];
};

static CUresult find_stream(struct gpu *gpu, unsigned number, CUstream *out)
{
	CUresult result = CUDA_SUCCESS;

	LOCKED(&gpu->lock);
	if (!gpu->streams[number])
		result = ON_GPU(gpu, cuStreamCreate(&gpu->streams[number], CU_STREAM_NON_BLOCKING));
	*out = gpu->streams[number];
	return result;
}

static int aim_track(struct gpu *gpu, struct track *track, unsigned stream,
		     struct ckptfs_error *err)
{
	TRY(driver_check(gpu->driver, find_stream(gpu, stream, &track->stream), "create a stream",
			 err));
	if (track->end)
		return 0;
	return driver_check(gpu->driver,
			    ON_GPU(gpu, cuEventCreate(&track->end, CU_EVENT_DISABLE_TIMING)),
			    "create an event", err);
}

int gpu_queue_take(struct gpu *gpu, struct gpu_queue **out, struct ckptfs_error *err)
{
	AUTO_FREE struct gpu_queue *queue = calloc(1, sizeof(*queue));

	if (!queue)
		return error_no_memory(err);
	queue->gpu = gpu;
	TRY(aim_track(gpu, &queue->copies, 0, err));
	*out = TAKE(queue);
	return 0;
}

void gpu_queue_batch(struct gpu_queue *queue)
{
	queue->batches = true;
}

void gpu_queue_return(struct gpu_queue *queue)
{
	if (!queue)
		return;
	gpu_queue_wait(queue, NULL);
	ON_GPU(queue->gpu, cuEventDestroy(queue->copies.end));
	if (queue->kernels.end)
		ON_GPU(queue->gpu, cuEventDestroy(queue->kernels.end));
	free(queue);
}

static int check_copy(struct gpu_queue *queue, CUresult result, struct ckptfs_error *err)
{
	if (result)
		queue->gpu->gpus->failed = true;
	return driver_check(queue->gpu->driver, result, "copy", err);
}

static CUresult copy_row(struct gpu_queue *queue, enum gpu_direction direction, uint64_t to,
			 uint64_t from, size_t size)
{
	struct gpu *gpu = queue->gpu;

	if (direction == GPU_UPLOAD)
		return ON_GPU(gpu,
			      cuMemcpyHtoDAsync(to, as_pointer(from), size, queue->copies.stream));
	if (direction == GPU_DOWNLOAD)
		return ON_GPU(gpu,
			      cuMemcpyDtoHAsync(as_pointer(to), from, size, queue->copies.stream));
	return ON_GPU(gpu, cuMemcpyDtoDAsync(to, from, size, queue->copies.stream));
}

static CUresult copy_pitched(struct gpu_queue *queue, enum gpu_direction direction,
			     const struct gpu_rows *rows)
{
	CUDA_MEMCPY2D copy = {
		.srcMemoryType =
			direction == GPU_UPLOAD ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE,
		.srcHost = as_pointer(rows->from),
		.srcDevice = rows->from,
		.srcPitch = rows->from_pitch,
		.dstMemoryType =
			direction == GPU_DOWNLOAD ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE,
		.dstHost = as_pointer(rows->to),
		.dstDevice = rows->to,
		.dstPitch = rows->to_pitch,
		.WidthInBytes = rows->width,
		.Height = rows->height,
	};

	return ON_GPU(queue->gpu, cuMemcpy2DAsync(&copy, queue->copies.stream));
}

static int send_held(struct gpu_queue *queue, struct ckptfs_error *err)
{
	CUresult result = CUDA_SUCCESS;
	size_t count = queue->held;

	queue->held = 0;
#if HAVE_BATCH_COPY
	if (count > 2 && queue->gpu->copies_in_batches) {
		CUmemcpyAttributes attributes = { .srcAccessOrder =
							  CU_MEMCPY_SRC_ACCESS_ORDER_STREAM };

		if (!ON_GPU(queue->gpu, cuMemcpyBatchAsync(queue->to, queue->from, queue->sizes,
							   count, &attributes, &(size_t){ 0 }, 1,
							   queue->copies.stream)))
			return 0;
		/* Any that it did queue are made twice, with the same bytes. */
		queue->gpu->copies_in_batches = false;
	}
#endif
	for (size_t i = 0; i < count && !result; i++)
		result = copy_row(queue, GPU_UPLOAD, queue->to[i], queue->from[i], queue->sizes[i]);
	return check_copy(queue, result, err);
}

int gpu_queue_copy(struct gpu_queue *queue, enum gpu_direction direction,
		   const struct gpu_rows *rows, struct ckptfs_error *err)
{
	queue->copies.busy = queue->copies.unmarked = true;
	if (rows->height > 1 &&
	    MAX(rows->to_pitch, rows->from_pitch) <= (uint64_t)queue->gpu->max_pitch) {
		CUresult result = copy_pitched(queue, direction, rows);

		/* Within a device, the driver may refuse a pitch that it did not choose. */
		if (direction != GPU_WITHIN || result != CUDA_ERROR_INVALID_VALUE)
			return check_copy(queue, result, err);
	}
	for (uint64_t y = 0; y < rows->height; y++) {
		uint64_t to = rows->to + y * rows->to_pitch,
			 from = rows->from + y * rows->from_pitch;

		if (!queue->batches || direction != GPU_UPLOAD || rows->width >= SMALL_COPY) {
			TRY(check_copy(queue, copy_row(queue, direction, to, from, rows->width),
				       err));
			continue;
		}
		if (queue->held == MAX_HELD)
			TRY(send_held(queue, err));
		/* Neighbours are not merged: one copy may not span two allocations. */
		queue->to[queue->held] = to;
		queue->from[queue->held] = from;
		queue->sizes[queue->held++] = rows->width;
	}
	return 0;
}

static int launch(struct gpu_queue *queue, CUfunction kernel, const void *argument, unsigned frames,
		  struct ckptfs_error *err)
{
	struct track *track = &queue->kernels;
	struct gpu *gpu = queue->gpu;
	unsigned shared = kernel == gpu->fingerprint ? 0 : KERNEL_SHARED;

	if (!track->busy)
		TRY(aim_track(gpu, track, 1 + gpu->kernel_turn++ % KERNEL_STREAMS, err));
	track->busy = track->unmarked = true;
	return check_copy(
		queue,
		ON_GPU(gpu, cuLaunchKernel(kernel, frames, 1, 1, KERNEL_THREADS, 1, 1, shared,
					   track->stream, (void *[]){ (void *)argument }, NULL)),
		err);
}

int gpu_queue_deliver(struct gpu_queue *queue, const struct gpu_delivery *delivery, unsigned frames,
		      struct ckptfs_error *err)
{
	return launch(queue, queue->gpu->deliver, delivery, frames, err);
}

int gpu_queue_encode(struct gpu_queue *queue, const struct gpu_encoding *encoding, unsigned frames,
		     struct ckptfs_error *err)
{
	return launch(queue, queue->gpu->encode, encoding, frames, err);
}

int gpu_queue_update(struct gpu_queue *queue, const struct gpu_delivery *deliveries, unsigned count,
		     struct ckptfs_error *err)
{
	return launch(queue, queue->gpu->update, (const void *)&deliveries, count * KERNEL_FRAMES,
		      err);
}

int gpu_queue_fingerprint(struct gpu_queue *queue, struct gpu_region *regions, unsigned count,
			  struct ckptfs_error *err)
{
	return launch(queue, queue->gpu->fingerprint, (const void *)&regions, count, err);
}

static int mark_end(struct gpu_queue *queue, struct track *track, struct ckptfs_error *err)
{
	if (track->unmarked)
		TRY(check_copy(queue, ON_GPU(queue->gpu, cuEventRecord(track->end, track->stream)),
			       err));
	track->unmarked = false;
	return 0;
}

int gpu_queue_flush(struct gpu_queue *queue, struct ckptfs_error *err)
{
	TRY(send_held(queue, err));
	TRY(mark_end(queue, &queue->copies, err));
	return mark_end(queue, &queue->kernels, err);
}

/* `rc` is the result so far. */
static int wait_for(struct gpu_queue *queue, struct track *track, int rc, struct ckptfs_error *err)
{
	if (!track->busy)
		return rc;
	if (rc == 0)
		rc = check_copy(queue, ON_GPU(queue->gpu, cuEventSynchronize(track->end)), err);
	/* Either the context is dead, and copies with it, or another way of waiting works. */
	if (rc < 0)
		ON_GPU(queue->gpu, cuStreamSynchronize(track->stream));
	track->busy = track->unmarked = false;
	return rc;
}

int gpu_queue_wait(struct gpu_queue *queue, struct ckptfs_error *err)
{
	int rc = wait_for(queue, &queue->copies, gpu_queue_flush(queue, err), err);

	return wait_for(queue, &queue->kernels, rc, err);
}
