/* Loads the kernels, which the build has embedded, into a device's context. */
#include "gpu/device.h"
#include "gpu/gpu.h"
#include "gpu/kernels.h"

static CUresult find_kernel(struct gpu *gpu, const char *name, CUfunction *kernel)
{
	CUresult result = ON_GPU(gpu, cuModuleGetFunction(kernel, gpu->module, name));

	return result ?
		       result :
		       ON_GPU(gpu, cuFuncSetAttribute(
					   *kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
					   KERNEL_SHARED));
}

static bool load(struct gpu *gpu)
{
	CUmodule module;
	int reads_pinned = 0;

	gpu->driver->cuDeviceGetAttribute(
		&reads_pinned, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
		gpu->device);
	/* A build without nvcc has an image of one zero. */
	if (!reads_pinned || !kernel_image[0] ||
	    ON_GPU(gpu, cuModuleLoadData(&module, kernel_image)))
		return false;
	gpu->module = module;
	return !find_kernel(gpu, "deliver", &gpu->deliver) &&
	       !find_kernel(gpu, "encode", &gpu->encode) &&
	       !find_kernel(gpu, "update", &gpu->update) &&
	       !find_kernel(gpu, "fingerprint", &gpu->fingerprint);
}

bool gpu_has_kernels(struct gpu *gpu)
{
	if (gpu->kernels == KERNELS_UNTRIED) {
		LOCKED(&gpu->lock);
		if (gpu->kernels == KERNELS_UNTRIED)
			gpu->kernels = load(gpu) ? KERNELS_LOADED : KERNELS_ABSENT;
	}
	return gpu->kernels == KERNELS_LOADED;
}
