/* What the files that talk to the CUDA driver share. Everything else uses gpu/gpu.h. */
#pragma once

#include <cuda.h>
#include <sys/queue.h>

#include "gpu/gpu.h"

/* cuda.h's macros turn each of these into its versioned name, here and wherever it is called. */
#define DRIVER_CALLS(X)                      \
	X(cuInit)                            \
	X(cuGetErrorName)                    \
	X(cuDeviceGetCount)                  \
	X(cuDeviceGet)                       \
	X(cuDeviceGetName)                   \
	X(cuDeviceGetUuid_v2)                \
	X(cuDeviceGetPCIBusId)               \
	X(cuDeviceGetAttribute)              \
	X(cuDevicePrimaryCtxRetain)          \
	X(cuDevicePrimaryCtxRelease)         \
	X(cuDevicePrimaryCtxSetFlags)        \
	X(cuCtxPushCurrent)                  \
	X(cuCtxPopCurrent)                   \
	X(cuThreadExchangeStreamCaptureMode) \
	X(cuCtxSetLimit)                     \
	X(cuCtxSynchronize)                  \
	X(cuStreamCreate)                    \
	X(cuStreamDestroy)                   \
	X(cuStreamQuery)                     \
	X(cuStreamSynchronize)               \
	X(cuEventCreate)                     \
	X(cuEventDestroy)                    \
	X(cuEventRecord)                     \
	X(cuEventSynchronize)                \
	X(cuModuleLoadData)                  \
	X(cuModuleUnload)                    \
	X(cuModuleGetFunction)               \
	X(cuFuncSetAttribute)                \
	X(cuLaunchKernel)                    \
	X(cuMemAlloc)                        \
	X(cuMemFree)                         \
	X(cuMemGetAddressRange)              \
	X(cuPointerGetAttributes)            \
	X(cuIpcGetMemHandle)                 \
	X(cuIpcOpenMemHandle)                \
	X(cuIpcCloseMemHandle)               \
	X(cuMemHostRegister)                 \
	X(cuMemHostUnregister)               \
	X(cuMemcpyHtoDAsync)                 \
	X(cuMemcpyDtoHAsync)                 \
	X(cuMemcpyDtoDAsync)                 \
	X(cuMemcpy2DAsync)

#define HAVE_BATCH_COPY (CUDA_VERSION >= 13000)

struct driver {
#define DECLARE(name) __typeof__(name) *(name);
	DRIVER_CALLS(DECLARE)
#if HAVE_BATCH_COPY
	DECLARE(cuMemcpyBatchAsync) /* NULL with an older driver */
#endif
#undef DECLARE
};

int driver_load(struct driver *driver, struct ckptfs_error *err);
/* 0 for CUDA_SUCCESS; otherwise reports "CUDA: cannot ACTION: ERROR" as -ENODEV. */
int driver_check(const struct driver *driver, CUresult result, const char *action,
		 struct ckptfs_error *err);

struct gpus {
	bool daemon, loaded;
	struct driver driver;
	pthread_mutex_t lock; /* over the driver's loading and the list */
	SLIST_HEAD(, gpu) open;
	struct cufile_library *cufile; /* once loaded and started */
	_Atomic size_t count;
	_Atomic bool failed;
};

/* A launch has too few frames to keep the link busy by itself. */
#define KERNEL_STREAMS 4

/* What nvcc made of gpu/kernels.cu. */
extern const uint64_t kernel_image[];

struct gpu {
	struct gpus *gpus;
	const struct driver *driver;
	int ordinal, numa_node, max_pitch;
	_Atomic bool copies_in_batches;
	CUdevice device;
	CUcontext context;
	CUuuid uuid;
	char name[128];
	pthread_mutex_t lock;		      /* over making the streams and loading the module */
	CUstream streams[1 + KERNEL_STREAMS]; /* for copies, then for kernels; made when needed */
	_Atomic unsigned kernel_turn;
	_Atomic enum { KERNELS_UNTRIED, KERNELS_LOADED, KERNELS_ABSENT } kernels;
	CUmodule module;
	CUfunction deliver, encode, update, fingerprint;
	SLIST_ENTRY(gpu) link;
};

/*
 * Makes a driver call with a context current, and yields its result. Without the relaxed mode, it
 * would fail while another thread captures a graph, and spoil the capture.
 */
#define IN_CONTEXT(driver, context, call)                                    \
	({                                                                   \
		CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;  \
		CUresult result_ = (driver)->cuCtxPushCurrent(context);      \
		if (result_ == CUDA_SUCCESS) {                               \
			(driver)->cuThreadExchangeStreamCaptureMode(&mode_); \
			result_ = (driver)->call;                            \
			(driver)->cuThreadExchangeStreamCaptureMode(&mode_); \
			(driver)->cuCtxPopCurrent(&(CUcontext){ NULL });     \
		}                                                            \
		result_;                                                     \
	})

#define ON_GPU(gpu, call) IN_CONTEXT((gpu)->driver, (gpu)->context, call)

int gpus_load_driver(struct gpus *gpus, struct ckptfs_error *err);
void gpus_close_cufile(struct gpus *gpus);
