/* Device allocations, their sharing between processes, and pinned host memory. */
#include "gpu/device.h"
#include "gpu/gpu.h"

_Static_assert(sizeof(CUipcMemHandle) == sizeof(((struct ckptfs_ioc_buffer *)NULL)->handle),
	       "the ioctl carries a handle as plain bytes");

int gpu_find_allocation(struct gpus *gpus, uint64_t address, struct gpu_allocation *out,
			struct ckptfs_error *err)
{
	CUpointer_attribute asked[] = {
		CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
		CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
		CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
		CU_POINTER_ATTRIBUTE_RANGE_SIZE,
		CU_POINTER_ATTRIBUTE_CONTEXT,
		CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
	};
	unsigned type = 0, exportable = 0;
	int ordinal = 0;
	CUdeviceptr base = 0;
	size_t size = 0;
	CUcontext context = NULL;
	void *answers[] = { &type, &ordinal, &base, &size, &context, &exportable };
	const struct driver *driver = &gpus->driver;

	TRY(gpus_load_driver(gpus, err));
	TRY(driver_check(driver,
			 driver->cuPointerGetAttributes(COUNT_OF(asked), asked, answers, address),
			 "look up a pointer", err));
	if (type != CU_MEMORYTYPE_DEVICE && type != CU_MEMORYTYPE_UNIFIED)
		return error_set(err, EINVAL, "%#" PRIx64 " is not an address in CUDA memory",
				 address);
	*out = (struct gpu_allocation){ .base = base, .size = size, .exportable = exportable };
	TRY(gpu_by_ordinal(gpus, ordinal, &out->gpu, err));
	out->context = context == out->gpu->context ? NULL : context;
	return 0;
}

int gpu_alloc(struct gpu *gpu, uint64_t size, uint64_t *address, struct ckptfs_error *err)
{
	CUdeviceptr pointer = 0;

	TRY(driver_check(gpu->driver, ON_GPU(gpu, cuMemAlloc(&pointer, size)), "allocate memory",
			 err));
	*address = pointer;
	return 0;
}

void gpu_free(struct gpu *gpu, uint64_t address)
{
	if (address)
		ON_GPU(gpu, cuMemFree(address));
}

int gpu_export(struct gpu *gpu, uint64_t base, struct ckptfs_ioc_buffer *buffer,
	       struct ckptfs_error *err)
{
	CUipcMemHandle handle = { 0 };

	TRY(driver_check(gpu->driver, ON_GPU(gpu, cuIpcGetMemHandle(&handle, base)),
			 "export the destination", err));
	memcpy(buffer->handle, &handle, sizeof(handle));
	memcpy(buffer->device, gpu->uuid.bytes, sizeof(buffer->device));
	return 0;
}

static bool context_is_dead(struct gpu *gpu)
{
	CUresult result = ON_GPU(gpu, cuStreamQuery(NULL));

	return result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY;
}

int gpu_import(struct gpu *gpu, const struct ckptfs_ioc_buffer *buffer, struct gpu_allocation *out,
	       struct ckptfs_error *err)
{
	CUdeviceptr mapped = 0, base = 0;
	CUipcMemHandle handle;
	size_t size = 0;
	CUresult result;

	memcpy(&handle, buffer->handle, sizeof(handle));
	result = ON_GPU(gpu,
			cuIpcOpenMemHandle(&mapped, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
	if (!result) {
		result = ON_GPU(gpu, cuMemGetAddressRange(&base, &size, mapped));
		if (result)
			ON_GPU(gpu, cuIpcCloseMemHandle(mapped));
	}
	/* A client's bad handle must not cost the others their context. */
	if (result && context_is_dead(gpu))
		gpu->gpus->failed = true;
	TRY(driver_check(gpu->driver, result, "import the destination", err));
	*out = (struct gpu_allocation){ .gpu = gpu, .base = mapped, .size = base + size - mapped };
	return 0;
}

void gpu_unimport(const struct gpu_allocation *import)
{
	ON_GPU(import->gpu, cuIpcCloseMemHandle(import->base));
}

bool gpu_pin(struct gpu *gpu, void *data, size_t size)
{
	return !ON_GPU(
		gpu, cuMemHostRegister(data, size,
				       CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
}

void gpu_unpin(struct gpu *gpu, void *data)
{
	ON_GPU(gpu, cuMemHostUnregister(data));
}
