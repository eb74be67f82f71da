/* What the files behind gpu/gpu.h know of a device. */
#pragma once

#include <sys/queue.h>

#include "gpu/driver.h"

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

#define ON_GPU(gpu, call) IN_CONTEXT((gpu)->driver, (gpu)->context, call)

int gpus_load_driver(struct gpus *gpus, struct ckptfs_error *err);
