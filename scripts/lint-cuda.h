/* What nvcc declares for a kernel, as far as clang-tidy needs it: it cannot read CUDA's own
 * headers. */
#pragma once

#include <__clang_cuda_builtin_vars.h>
#include <string.h>

#define __CUDACC__
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#define __forceinline__ inline
#define __grid_constant__
#define memcpy __builtin_memcpy

struct uint4 {
	unsigned x, y, z, w;
};

__device__ unsigned __popc(unsigned bits);
__device__ unsigned __ffs(unsigned bits);
__device__ unsigned min(unsigned a, unsigned b);
__device__ unsigned __shfl_sync(unsigned lanes, unsigned value, int lane);
__device__ unsigned long long __shfl_down_sync(unsigned lanes, unsigned long long value,
					       unsigned distance);
__device__ unsigned __shfl_up_sync(unsigned lanes, unsigned value, unsigned distance);
__device__ unsigned __reduce_add_sync(unsigned lanes, unsigned value);
__device__ int __syncthreads_or(int value);
__device__ unsigned atomicAdd(unsigned *word, unsigned value);
__device__ unsigned long long atomicAdd(unsigned long long *word, unsigned long long value);
__device__ unsigned atomicCAS(unsigned *word, unsigned expected, unsigned value);
__device__ unsigned atomicOr(unsigned *word, unsigned value);
