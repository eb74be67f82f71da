/* Streams, and the copies on them. */
#include "sink/driver.h"

#define SMALL_COPY (256 * KIB) /* below this, the call costs about as much as the copy */
#define MAX_HELD 256

struct gpu_stream {
	struct gpu *gpu;
	CUstream stream;
	bool busy;
	/* Small uploads that wait for company. */
	size_t held;
	CUdeviceptr to[MAX_HELD], from[MAX_HELD];
	size_t sizes[MAX_HELD];
	SLIST_ENTRY(gpu_stream) link;
};

static struct gpu_stream *take_idle(struct gpu *gpu)
{
	LOCKED(&gpu->lock);
	struct gpu_stream *stream = SLIST_FIRST(&gpu->idle_streams);

	if (stream)
		SLIST_REMOVE_HEAD(&gpu->idle_streams, link);
	return stream;
}

int gpu_stream_take(struct gpu *gpu, struct gpu_stream **out, struct ckptfs_error *err)
{
	AUTO_FREE struct gpu_stream *stream = take_idle(gpu);

	if (!stream) {
		stream = calloc(1, sizeof(*stream));
		if (!stream)
			return error_no_memory(err);
		stream->gpu = gpu;
		TRY(driver_check(
			gpu->driver,
			ON_GPU(gpu, cuStreamCreate(&stream->stream, CU_STREAM_NON_BLOCKING)),
			"create a stream", err));
	}
	*out = TAKE(stream);
	return 0;
}

void gpu_stream_return(struct gpu_stream *stream)
{
	if (!stream)
		return;
	gpu_stream_wait(stream, NULL);
	LOCKED(&stream->gpu->lock);
	SLIST_INSERT_HEAD(&stream->gpu->idle_streams, stream, link);
}

void gpu_destroy_streams(struct gpu *gpu)
{
	for (struct gpu_stream *stream; (stream = take_idle(gpu)); free(stream))
		ON_GPU(gpu, cuStreamDestroy(stream->stream));
}

static int check_copy(struct gpu_stream *stream, CUresult result, struct ckptfs_error *err)
{
	if (result)
		stream->gpu->gpus->failed = true;
	return driver_check(stream->gpu->driver, result, "copy", err);
}

static CUresult copy_row(struct gpu_stream *stream, enum gpu_direction direction, uint64_t to,
			 uint64_t from, size_t size)
{
	struct gpu *gpu = stream->gpu;

	if (direction == GPU_UPLOAD)
		return ON_GPU(gpu, cuMemcpyHtoDAsync(to, as_pointer(from), size, stream->stream));
	if (direction == GPU_DOWNLOAD)
		return ON_GPU(gpu, cuMemcpyDtoHAsync(as_pointer(to), from, size, stream->stream));
	return ON_GPU(gpu, cuMemcpyDtoDAsync(to, from, size, stream->stream));
}

static CUresult copy_pitched(struct gpu_stream *stream, enum gpu_direction direction,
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

	return ON_GPU(stream->gpu, cuMemcpy2DAsync(&copy, stream->stream));
}

int gpu_stream_flush(struct gpu_stream *stream, struct ckptfs_error *err)
{
	CUresult result = CUDA_SUCCESS;
	size_t count = stream->held;

	stream->held = 0;
#if HAVE_BATCH_COPY
	if (count > 2 && stream->gpu->driver->cuMemcpyBatchAsync) {
		CUmemcpyAttributes attributes = { .srcAccessOrder =
							  CU_MEMCPY_SRC_ACCESS_ORDER_STREAM };

		result = ON_GPU(stream->gpu,
				cuMemcpyBatchAsync(stream->to, stream->from, stream->sizes, count,
						   &attributes, &(size_t){ 0 }, 1, stream->stream));
		return check_copy(stream, result, err);
	}
#endif
	for (size_t i = 0; i < count && !result; i++)
		result = copy_row(stream, GPU_UPLOAD, stream->to[i], stream->from[i],
				  stream->sizes[i]);
	return check_copy(stream, result, err);
}

int gpu_stream_copy(struct gpu_stream *stream, enum gpu_direction direction,
		    const struct gpu_rows *rows, struct ckptfs_error *err)
{
	stream->busy = true;
	if (rows->height > 1 &&
	    MAX(rows->to_pitch, rows->from_pitch) <= (uint64_t)stream->gpu->max_pitch) {
		CUresult result = copy_pitched(stream, direction, rows);

		/* Within a device, the driver may refuse a pitch that it did not choose. */
		if (direction != GPU_WITHIN || result != CUDA_ERROR_INVALID_VALUE)
			return check_copy(stream, result, err);
	}
	for (uint64_t y = 0; y < rows->height; y++) {
		uint64_t to = rows->to + y * rows->to_pitch,
			 from = rows->from + y * rows->from_pitch;

		if (direction != GPU_UPLOAD || rows->width >= SMALL_COPY) {
			TRY(check_copy(stream, copy_row(stream, direction, to, from, rows->width),
				       err));
			continue;
		}
		if (stream->held == MAX_HELD)
			TRY(gpu_stream_flush(stream, err));
		/* Neighbours are not merged: one copy may not span two allocations. */
		stream->to[stream->held] = to;
		stream->from[stream->held] = from;
		stream->sizes[stream->held++] = rows->width;
	}
	return 0;
}

int gpu_stream_wait(struct gpu_stream *stream, struct ckptfs_error *err)
{
	CUresult result;
	int rc;

	if (!stream->busy)
		return 0;
	rc = gpu_stream_flush(stream, err);
	result = ON_GPU(stream->gpu, cuStreamSynchronize(stream->stream));
	/* Either the context is dead, and copies with it, or a second way of waiting works. */
	if (result)
		ON_GPU(stream->gpu, cuCtxSynchronize());
	stream->busy = false;
	return rc < 0 ? rc : check_copy(stream, result, err);
}
