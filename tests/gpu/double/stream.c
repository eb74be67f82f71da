/* The double's streams. A copy is checked when it is queued, and happens when it is waited for. */
#include "double.h"

/* One side of a copy. Pageable memory has no region. */
struct side {
	uint64_t address, pitch;
	struct region *region;
	uint8_t *bytes;
};

struct copy {
	struct side to, from;
	uint64_t width, height;
	struct work *work; /* instead of those */
	uint64_t number;   /* in its stream, from 1 */
	pthread_t sender;
	STAILQ_ENTRY(copy) link;
	uint8_t staged[]; /* a pageable source, which the driver takes before it returns */
};

struct CUstream_st {
	CUcontext context;
	STAILQ_HEAD(, copy) copies;
	LIST_ENTRY(CUstream_st) link;
	uint64_t queued; /* so far */
	bool is_default;
};

struct CUevent_st {
	CUstream stream;
	uint64_t last; /* the number of the last copy before it */
	pthread_t recorder;
};

static LIST_HEAD(, CUstream_st) streams;

static void copy_rows(const struct side *to, const struct side *from, uint64_t width,
		      uint64_t height)
{
	for (uint64_t row = 0; row < height; row++)
		memcpy(to->bytes + row * to->pitch, from->bytes + row * from->pitch, width);
}

static void count_copy(const struct copy *copy, int change)
{
	if (copy->to.region)
		copy->to.region->copies += (unsigned)change;
	if (copy->from.region)
		copy->from.region->copies += (unsigned)change;
	state->in_flight += change;
}

static void end_first_copy(CUstream stream, bool lose)
{
	struct copy *copy = STAILQ_FIRST(&stream->copies);

	STAILQ_REMOVE_HEAD(&stream->copies, link);
	if (!lose)
		copy_rows(&copy->to, &copy->from, copy->width, copy->height);
	if (copy->work)
		copy->work->visit(copy->work, -1, !lose);
	count_copy(copy, -1);
	free(copy->work);
	free(copy);
}

/* Copies are lost when the wait fails, so that ignoring the failure gives wrong bytes. */
static void drain(CUstream stream, bool lose)
{
	while (!STAILQ_EMPTY(&stream->copies))
		end_first_copy(stream, lose);
}

static void drain_context(CUcontext context, bool lose)
{
	CUstream stream;

	LIST_FOREACH(stream, &streams, link)
		if (stream->context == context)
			drain(stream, lose);
}

void streams_drain(CUcontext context)
{
	drain_context(context, state->fatal);
}

static CUstream stream_new(bool is_default)
{
	CUstream stream = calloc(1, sizeof(*stream));

	if (!stream)
		return NULL;
	stream->context = current_context();
	stream->is_default = is_default;
	STAILQ_INIT(&stream->copies);
	LIST_INSERT_HEAD(&streams, stream, link);
	state->streams += !is_default;
	return stream;
}

static void stream_free(CUstream stream)
{
	if (state->fatal)
		drain(stream, true);
	if (!STAILQ_EMPTY(&stream->copies))
		misuse("a stream ended with copies that nobody waited for");
	LIST_REMOVE(stream, link);
	state->streams -= !stream->is_default;
	free(stream);
}

void streams_end(CUcontext context)
{
	for (CUstream stream = LIST_FIRST(&streams), next; stream; stream = next) {
		next = LIST_NEXT(stream, link);
		if (stream->context == context)
			stream_free(stream);
	}
}

static bool names_default(CUstream handle)
{
	return !handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
}

/* NULL only for a default stream that has not been used. */
static CUstream find_stream(CUstream handle)
{
	CUstream stream;

	LIST_FOREACH(stream, &streams, link)
		if (stream == handle || (names_default(handle) && stream->is_default &&
					 stream->context == current_context()))
			break;
	if (!stream && !names_default(handle))
		misuse("used a stream that does not exist");
	if (stream && stream->context != current_context())
		misuse("used a stream outside its context");
	return stream;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
	ENTER_CONTEXT();
	if (flags > CU_STREAM_NON_BLOCKING)
		return CUDA_ERROR_INVALID_VALUE;
	*stream = stream_new(false);
	return *stream ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuStreamDestroy(CUstream stream)
{
	LOCKED(&driver_lock);
	CUresult result = enter_context();

	if (result == CUDA_ERROR_NOT_INITIALIZED)
		return result;
	if (names_default(stream))
		return CUDA_ERROR_INVALID_HANDLE;
	stream_free(find_stream(stream));
	return result;
}

/* Lets other threads into the driver meanwhile. */
static void take_time(int device)
{
	pthread_mutex_unlock(&driver_lock);
	if (state->delay_us)
		usleep((useconds_t)state->delay_us);
	if (state->stall && state->stall_device == device) {
		state->stalled++;
		while (state->stall)
			usleep(1000);
		state->stalled--;
	}
	pthread_mutex_lock(&driver_lock);
}

CUresult cuStreamSynchronize(CUstream handle)
{
	LOCKED(&driver_lock);
	CUresult result = enter_context();
	CUstream stream = find_stream(handle);

	if (!stream || STAILQ_EMPTY(&stream->copies))
		return result;
	take_time(stream->context->device);
	if (state->fatal)
		result = CUDA_ERROR_ILLEGAL_ADDRESS;
	drain(find_stream(handle), result != CUDA_SUCCESS);
	return result;
}

CUresult cuStreamQuery(CUstream handle)
{
	ENTER_CONTEXT();
	CUstream stream = find_stream(handle);

	return stream && !STAILQ_EMPTY(&stream->copies) ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
	ENTER_CONTEXT();
	(void)flags;
	*event = calloc(1, sizeof(**event));
	state->events += *event != NULL;
	return *event ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuEventDestroy(CUevent event)
{
	LOCKED(&driver_lock);
	free(event);
	state->events--;
	return enter_context();
}

CUresult cuEventRecord(CUevent event, CUstream handle)
{
	ENTER_CONTEXT();
	CUstream stream = find_stream(handle);

	*event = (struct CUevent_st){ stream, stream ? stream->queued : 0, pthread_self() };
	return CUDA_SUCCESS;
}

static const struct copy *first_before(CUevent event)
{
	const struct copy *copy = event->stream ? STAILQ_FIRST(&event->stream->copies) : NULL;

	return copy && copy->number <= event->last ? copy : NULL;
}

/* Later copies stay queued. A failure loses only those whose sender will hear of it. */
CUresult cuEventSynchronize(CUevent event)
{
	LOCKED(&driver_lock);
	CUresult result = enter_context();

	if (first_before(event))
		take_time(event->stream->context->device);
	if (state->fatal)
		result = CUDA_ERROR_ILLEGAL_ADDRESS;
	for (const struct copy *copy; (copy = first_before(event));)
		end_first_copy(event->stream,
			       state->fatal ||
				       (result && pthread_equal(copy->sender, event->recorder)));
	return result;
}

/* Its failure loses no copy: they may be other threads', who would never hear of it. */
CUresult cuCtxSynchronize(void)
{
	LOCKED(&driver_lock);
	CUresult result = enter_context();

	if (state->capturing)
		misuse("waited for a whole context, which spoils the capture of a graph");
	streams_drain(current_context());
	return result;
}

static CUresult resolve(struct side *side, uint64_t width, uint64_t height, CUcontext context)
{
	uint64_t span = (height - 1) * side->pitch + width;
	struct region *region = region_at(side->address);

	side->region = region;
	side->bytes = (uint8_t *)(uintptr_t)side->address;
	if (!is_device_address(side->address)) {
		/* The driver treats the whole copy as it does its first byte. */
		bool straddles = region && span > region->base + region->size - side->address;

		return straddles ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
	}
	if (!region || span > region->usable ||
	    side->address - region->base > region->usable - span)
		misuse("a copy of %" PRIu64 " bytes at %#" PRIx64 " leaves its allocation", span,
		       side->address);
	if (region->context != context)
		misuse("a copy was queued on another device than its memory");
	side->bytes = region->bytes + (side->address - region->base);
	return CUDA_SUCCESS;
}

/* With `late`, pageable memory too is touched only when the stream gets there. */
static CUresult queue(CUstream handle, struct copy model, bool late)
{
	CUstream stream = find_stream(handle) ?: stream_new(true);
	struct copy *copy;
	bool stage;

	if (!stream)
		return CUDA_ERROR_OUT_OF_MEMORY;
	if (!model.width || !model.height)
		return CUDA_SUCCESS;
	CHECK(resolve(&model.to, model.width, model.height, stream->context));
	CHECK(resolve(&model.from, model.width, model.height, stream->context));
	stage = !model.from.region && !late;
	copy = malloc(sizeof(*copy) + (stage ? model.width * model.height : 0));
	if (!copy)
		return CUDA_ERROR_OUT_OF_MEMORY;
	*copy = model;
	copy->number = ++stream->queued;
	copy->sender = pthread_self();
	if (stage) {
		copy->from = (struct side){ .bytes = copy->staged, .pitch = model.width };
		copy_rows(&copy->from, &model.from, model.width, model.height);
	}
	STAILQ_INSERT_TAIL(&stream->copies, copy, link);
	count_copy(copy, 1);
	state->copies_made++;
	if (!model.to.region && !late)
		drain(stream, false);
	return CUDA_SUCCESS;
}

CUresult stream_queue_work(CUstream handle, struct work *work)
{
	CUstream stream = find_stream(handle);
	struct copy *copy = malloc(sizeof(*copy));

	if (!copy) {
		free(work);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	*copy = (struct copy){ .work = work, .number = ++stream->queued, .sender = pthread_self() };
	work->visit(work, 1, false);
	STAILQ_INSERT_TAIL(&stream->copies, copy, link);
	count_copy(copy, 1);
	return CUDA_SUCCESS;
}

static struct copy linear(uint64_t to, uint64_t from, uint64_t size)
{
	return (struct copy){ .to.address = to, .from.address = from, .width = size, .height = 1 };
}

/* Returns an address that the caller has said to be of this type. */
static uint64_t typed(CUmemorytype type, uint64_t address)
{
	if (type != CU_MEMORYTYPE_UNIFIED &&
	    is_device_address(address) != (type == CU_MEMORYTYPE_DEVICE))
		misuse("host and device addresses were confused");
	return address;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
	ENTER_CONTEXT();
	return queue(stream, linear(to, from, size), false);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
	return cuMemcpyAsync(typed(CU_MEMORYTYPE_DEVICE, to),
			     typed(CU_MEMORYTYPE_HOST, (uintptr_t)from), size, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream)
{
	return cuMemcpyAsync(typed(CU_MEMORYTYPE_HOST, (uintptr_t)to),
			     typed(CU_MEMORYTYPE_DEVICE, from), size, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
	return cuMemcpyAsync(typed(CU_MEMORYTYPE_DEVICE, to), typed(CU_MEMORYTYPE_DEVICE, from),
			     size, stream);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size)
{
	CHECK(cuMemcpyDtoHAsync(to, from, size, NULL));
	return cuStreamSynchronize(NULL);
}

static struct side side_2d(CUmemorytype type, const void *host, CUdeviceptr device, uint64_t pitch,
			   uint64_t x, uint64_t y)
{
	uint64_t address = typed(type, type == CU_MEMORYTYPE_HOST ? (uintptr_t)host : device);

	return (struct side){ .address = address + y * pitch + x, .pitch = pitch };
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *c, CUstream stream)
{
	ENTER_CONTEXT();
	struct copy copy = {
		.to = side_2d(c->dstMemoryType, c->dstHost, c->dstDevice, c->dstPitch,
			      c->dstXInBytes, c->dstY),
		.from = side_2d(c->srcMemoryType, c->srcHost, c->srcDevice, c->srcPitch,
				c->srcXInBytes, c->srcY),
		.width = c->WidthInBytes,
		.height = c->Height,
	};

	if (c->dstPitch < copy.width + c->dstXInBytes ||
	    c->srcPitch < copy.width + c->srcXInBytes ||
	    MAX(c->dstPitch, c->srcPitch) > (uint64_t)state->max_pitch)
		return CUDA_ERROR_INVALID_VALUE;
	return queue(stream, copy, false);
}

#if CUDA_VERSION >= 13000
/* A batch has no order, so this one runs backwards. */
CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
			    CUmemcpyAttributes *attributes, size_t *starts, size_t attribute_count,
			    CUstream stream)
{
	ENTER_CONTEXT();
	if (!stream || stream == CU_STREAM_LEGACY || !attribute_count || attribute_count > count ||
	    starts[0])
		return CUDA_ERROR_INVALID_VALUE;
	state->batches_made++;
	for (size_t i = count, at = attribute_count - 1; i--;) {
		CUmemcpySrcAccessOrder order;

		while (starts[at] > i)
			at--;
		order = attributes[at].srcAccessOrder;
		if (!sizes[i] || order == CU_MEMCPY_SRC_ACCESS_ORDER_INVALID ||
		    (state->no_batch && i < count / 2))
			return CUDA_ERROR_INVALID_VALUE;
		CHECK(queue(stream, linear(to[i], from[i], sizes[i]),
			    order != CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL));
	}
	return CUDA_SUCCESS;
}
#endif
