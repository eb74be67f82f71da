/* Devices and their primary contexts. */
#include "gpu/gpu.h"

#include <ctype.h>

#include "base/memory.h"
#include "gpu/cufile.h"
#include "gpu/device.h"

struct gpus *gpus_new(bool daemon)
{
	struct gpus *gpus = calloc(1, sizeof(*gpus));

	if (gpus) {
		gpus->daemon = daemon;
		pthread_mutex_init(&gpus->lock, NULL);
	}
	return gpus;
}

void gpus_close(struct gpus *gpus)
{
	LOCKED(&gpus->lock);
	gpus_close_cufile(gpus);
	for (struct gpu *gpu; (gpu = SLIST_FIRST(&gpus->open));) {
		SLIST_REMOVE_HEAD(&gpus->open, link);
		for (size_t i = 0; i < COUNT_OF(gpu->streams); i++)
			if (gpu->streams[i])
				ON_GPU(gpu, cuStreamDestroy(gpu->streams[i]));
		if (gpu->module)
			ON_GPU(gpu, cuModuleUnload(gpu->module));
		gpus->driver.cuDevicePrimaryCtxRelease(gpu->device);
		free(gpu);
	}
	gpus->count = 0;
	gpus->failed = false;
}

void gpus_free(struct gpus *gpus)
{
	if (gpus)
		gpus_close(gpus);
	free(gpus);
}

size_t gpus_count(struct gpus *gpus)
{
	return gpus->count;
}

bool gpus_failed(struct gpus *gpus)
{
	return gpus->failed;
}

int gpus_load_driver(struct gpus *gpus, struct ckptfs_error *err)
{
	LOCKED(&gpus->lock);
	if (!gpus->loaded)
		TRY(driver_load(&gpus->driver, err));
	gpus->loaded = true;
	return 0;
}

static int numa_node_of(const struct gpu *gpu)
{
	char bus[32];

	if (gpu->driver->cuDeviceGetPCIBusId(bus, sizeof(bus), gpu->device))
		return -1;
	for (char *c = bus; *c; c++)
		*c = (char)tolower((unsigned char)*c);
	return memory_node_of_pci_device(bus);
}

/* Other projects have seen cuMemcpyBatchAsync crash or hang from Blackwell on. */
static bool can_copy_in_batches(const struct gpu *gpu)
{
#if HAVE_BATCH_COPY
	enum { BLACKWELL = 10 };
	int major;

	if (gpu->driver->cuMemcpyBatchAsync &&
	    !gpu->driver->cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
					       gpu->device))
		return major < BLACKWELL;
#endif
	(void)gpu;
	return false;
}

static CUresult describe(struct gpu *gpu)
{
	const struct driver *driver = gpu->driver;
	CUresult result = driver->cuDeviceGet(&gpu->device, gpu->ordinal);

	if (!result)
		result = driver->cuDeviceGetUuid_v2(&gpu->uuid, gpu->device);
	if (!result)
		result = driver->cuDeviceGetName(gpu->name, sizeof(gpu->name), gpu->device);
	if (!result)
		result = driver->cuDeviceGetAttribute(&gpu->max_pitch,
						      CU_DEVICE_ATTRIBUTE_MAX_PITCH, gpu->device);
	return result;
}

/* Our kernels use no stack, heap or printf, and these limits are half of a context's memory. */
static void shrink_context(struct gpu *gpu)
{
	static const CUlimit limits[] = { CU_LIMIT_STACK_SIZE, CU_LIMIT_MALLOC_HEAP_SIZE,
					  CU_LIMIT_PRINTF_FIFO_SIZE };

	for (size_t i = 0; i < COUNT_OF(limits); i++)
		ON_GPU(gpu, cuCtxSetLimit(limits[i], 0));
}

static int open_gpu(struct gpus *gpus, int ordinal, struct gpu **out, struct ckptfs_error *err)
{
	const struct driver *driver = &gpus->driver;
	AUTO_FREE struct gpu *gpu = calloc(1, sizeof(*gpu));

	if (!gpu)
		return error_no_memory(err);
	*gpu = (struct gpu){ .gpus = gpus,
			     .driver = driver,
			     .ordinal = ordinal,
			     .lock = PTHREAD_MUTEX_INITIALIZER };
	TRY(error_prefix(err, driver_check(driver, describe(gpu), "find the device", err),
			 "cuda:%d", ordinal));
	gpu->numa_node = numa_node_of(gpu);
	gpu->copies_in_batches = can_copy_in_batches(gpu);
	if (gpus->daemon)
		driver->cuDevicePrimaryCtxSetFlags(gpu->device, CU_CTX_SCHED_YIELD);
	TRY(driver_check(driver, driver->cuDevicePrimaryCtxRetain(&gpu->context, gpu->device),
			 "create a context", err));
	if (gpus->daemon)
		shrink_context(gpu);
	SLIST_INSERT_HEAD(&gpus->open, gpu, link);
	gpus->count++;
	*out = TAKE(gpu);
	return 0;
}

int gpu_by_ordinal(struct gpus *gpus, int ordinal, struct gpu **out, struct ckptfs_error *err)
{
	TRY(gpus_load_driver(gpus, err));
	LOCKED(&gpus->lock);
	SLIST_FOREACH(*out, &gpus->open, link)
		if ((*out)->ordinal == ordinal)
			return 0;
	return open_gpu(gpus, ordinal, out, err);
}

static struct gpu *find_open(struct gpus *gpus, const uint8_t uuid[16])
{
	struct gpu *gpu;

	LOCKED(&gpus->lock);
	SLIST_FOREACH(gpu, &gpus->open, link)
		if (!memcmp(gpu->uuid.bytes, uuid, sizeof(gpu->uuid.bytes)))
			break;
	return gpu;
}

int gpu_by_uuid(struct gpus *gpus, const uint8_t uuid[16], struct gpu **out,
		struct ckptfs_error *err)
{
	const struct driver *driver = &gpus->driver;
	int count = 0;

	*out = find_open(gpus, uuid);
	if (*out)
		return 0;
	TRY(gpus_load_driver(gpus, err));
	TRY(driver_check(driver, driver->cuDeviceGetCount(&count), "count the devices", err));
	for (int ordinal = 0; ordinal < count; ordinal++) {
		struct gpu candidate = { .driver = driver, .ordinal = ordinal };

		if (!describe(&candidate) &&
		    !memcmp(candidate.uuid.bytes, uuid, sizeof(candidate.uuid.bytes)))
			return gpu_by_ordinal(gpus, ordinal, out, err);
	}
	return error_set(err, ENODEV, "CUDA: none of the %d visible devices has the buffer's UUID",
			 count);
}

int gpu_ordinal(const struct gpu *gpu)
{
	return gpu->ordinal;
}

const char *gpu_name(const struct gpu *gpu)
{
	return gpu->name;
}

int gpu_numa_node(const struct gpu *gpu)
{
	return gpu->numa_node;
}

static CUresult wait_for_caller(const struct gpu_allocation *allocation,
				const struct caller_streams *streams)
{
	const struct gpu *gpu = allocation->gpu;
	CUresult result = CUDA_SUCCESS;
	bool named = false;

	if (allocation->context)
		return IN_CONTEXT(gpu->driver, allocation->context, cuCtxSynchronize());
	for (size_t i = 0; i < streams->named.count && !result; i++) {
		const struct caller_stream *it = &streams->named.items[i];

		if (it->device != gpu->ordinal)
			continue;
		/* On this thread, that handle names another stream than the caller's. */
		if (it->stream == CU_STREAM_PER_THREAD)
			return ON_GPU(gpu, cuCtxSynchronize());
		result = ON_GPU(gpu, cuStreamSynchronize(it->stream));
		named = true;
	}
	return named ? result : ON_GPU(gpu, cuCtxSynchronize());
}

int gpu_wait_for_caller(const struct gpu_allocation *allocation,
			const struct caller_streams *streams, struct ckptfs_error *err)
{
	return driver_check(allocation->gpu->driver, wait_for_caller(allocation, streams),
			    "wait for the work already queued", err);
}
