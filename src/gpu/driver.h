/* The calls of the CUDA driver. Private to this folder. */
#pragma once

#include <cuda.h>

#include "base/error.h"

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
