/*
 * The ioctls of a ckptfs mount. This header stands alone: a program needs no library of ours.
 *
 * Zero a struct before filling it in: unknown flags and non-zero reserved fields are EINVAL.
 * A failed call sets errno and explains itself in `result`.
 *
 *   EINTR    a signal cancelled the call, which can be made again
 *   ESTALE   the checkpoint changed after the handle was opened
 *   ENODEV   the daemon cannot upload to that buffer: read the file and upload it yourself
 *   EBUSY    another ADD or RUN is under way on the handle
 *   EDQUOT   the user has too many requests queued or loads running
 *
 * Synchronise the streams that use a buffer before asking for a load into it. Once LOAD or RUN has
 * returned, for whatever reason, no copy is in flight and the daemon has closed its imports, so the
 * buffer may be freed. After a failure its contents are undefined.
 */
#ifndef CKPTFS_IOCTL_H
#define CKPTFS_IOCTL_H

#include <stdint.h>
#include <sys/ioctl.h>

#define CKPTFS_IOC_ABI 1
#define CKPTFS_IOC_MAX_DIMS 16
#define CKPTFS_IOC_BATCH 30		   /* requests in one ADD */
#define CKPTFS_IOC_MAX_REQUESTS (1U << 20) /* requests on one handle */

/* A place in memory from cuMemAlloc or cudaMalloc. */
struct ckptfs_ioc_buffer {
	uint8_t handle[64]; /* from cuIpcGetMemHandle; it names the whole allocation */
	uint8_t device[16]; /* from cuDeviceGetUuid_v2, which tells MIG instances apart */
	uint64_t offset;    /* from the allocation's base */
};

struct ckptfs_ioc_result {
	uint64_t bytes;		   /* written to the destinations */
	uint64_t disk_bytes;	   /* read from storage */
	uint64_t page_cache_bytes; /* found in the page cache */
	uint64_t cache_bytes;	   /* found in the daemon's cache */
	int64_t request;	   /* the index of the request at fault, or -1 */
	uint32_t flags;		   /* those below */
	uint32_t reserved;
	char message[1024];
};

#define CKPTFS_IOC_UNPINNED 1U	  /* pinning was refused, so uploads were slower */
#define CKPTFS_IOC_CUFILE 2U	  /* io=gds sent reads through libcufile */
#define CKPTFS_IOC_GPU_DECODED 4U /* bytes crossed the link compressed */
#define CKPTFS_IOC_NO_KERNEL 8U	  /* they could have, had the GPU's kernels loaded */

/*
 * For LOAD and RUN: give back the daemon's GPU memory before replying, unless another load is
 * running or the mount has keep_gpu. Without this flag the daemon lets go within seconds.
 */
#define CKPTFS_IOC_RELEASE_GPU 1U

/* On a file under tensors/ or chunks/: upload a range of its bytes. */
struct ckptfs_ioc_load {
	struct ckptfs_ioc_result result;
	struct ckptfs_ioc_buffer buffer;
	uint64_t offset, length;
	uint32_t flags;
	uint32_t reserved[7];
};

#define CKPTFS_IOC_STRIDED 1U /* use `strides`; otherwise row-major without gaps */
/* In dimension `d`, take every other index from `start`. Each dimension before it has size 1. */
#define CKPTFS_IOC_EVERY_OTHER(d) (((uint32_t)(d) + 1) << 8)

struct ckptfs_ioc_request {
	struct ckptfs_ioc_buffer buffer;
	uint32_t tensor; /* its "id" in manifest.json */
	uint32_t flags;
	char dtype[16]; /* to cast to, or "" */
	int64_t start[CKPTFS_IOC_MAX_DIMS], size[CKPTFS_IOC_MAX_DIMS];
	int64_t strides[CKPTFS_IOC_MAX_DIMS]; /* in bytes */
};

/* On a checkpoint's directory: append requests to the open handle's list, all of them or none. */
struct ckptfs_ioc_add {
	struct ckptfs_ioc_result result;
	uint64_t generation; /* ESTALE unless it is the manifest's "generation", or 0 for any */
	uint32_t count;
	uint32_t reserved;
	struct ckptfs_ioc_request requests[CKPTFS_IOC_BATCH];
};

/* Run the handle's list as one plan. The list is then empty, except after EINTR. */
struct ckptfs_ioc_run {
	struct ckptfs_ioc_result result;
	uint32_t flags;
	uint32_t reserved[7];
};

/* From another thread: how far the handle's running call has come. Zeros when none runs. */
struct ckptfs_ioc_progress {
	uint64_t done, total;
	uint64_t reserved[2];
};

#define CKPTFS_IOC_SIGNATURE 0x736674706b63ULL /* "ckptfs" */
#define CKPTFS_IOC_IS_CHECKPOINT 1U	       /* the handle is a checkpoint's directory */
#define CKPTFS_IOC_CAN_UPLOAD 2U	       /* the daemon will try uploads for this caller */
#define CKPTFS_IOC_GPU_AT_HAND 4U /* it has a GPU context, or keeps the one that it makes */

/* On any handle. */
struct ckptfs_ioc_version {
	uint64_t signature;
	uint32_t abi;
	uint32_t features;
	uint64_t generation; /* of the handle's checkpoint, or 0 */
	uint64_t reserved[5];
};

/*
 * On a checkpoint's directory: where the caller would load it faster than from the mount. That is
 * so while the page cache holds all of its weights, the daemon holds none and has no GPU at hand,
 * and the mount shows the tensors as they are stored. Otherwise `path` is empty.
 */
struct ckptfs_ioc_source {
	uint64_t generation; /* of the handle's checkpoint */
	uint64_t stamp;	     /* by which the library of this release knows the same files */
	uint64_t reserved[6];
	char path[4096];
};

/* The ways that reads have gone since the mount began. */
#define CKPTFS_IOC_PATH_URING 1U
#define CKPTFS_IOC_PATH_PREAD 2U
#define CKPTFS_IOC_PATH_DIRECT 4U
#define CKPTFS_IOC_PATH_BUFFERED 8U
#define CKPTFS_IOC_PATH_UNPINNED 16U
#define CKPTFS_IOC_PATH_CUFILE 32U

/* On any handle. Sizes are in bytes, and `cached` includes `held`. */
struct ckptfs_ioc_status {
	uint64_t checkpoint_cached, checkpoint_held; /* of the handle's checkpoint, if it has one */
	uint64_t cache_limit, cached, held;
	uint64_t mapped, pinned; /* all buffers, in the cache or not */
	uint64_t disk_bytes, page_cache_bytes,
		cache_bytes;			  /* read so far, by where they were found */
	uint64_t delivered_bytes, uploaded_bytes; /* written: anywhere, and to GPUs */
	uint64_t slots_in_use, running_loads, queued_requests, open_gpus;
	uint64_t open_handles, open_checkpoints, nodes;
	uint64_t paths;	      /* a set of CKPTFS_IOC_PATH_* */
	uint64_t passthrough; /* the memory that the mount option of that name is using */
	uint64_t reserved[11];
};

#define CKPTFS_IOC_TYPE 0xCE
#define CKPTFS_IOC_VERSION _IOR(CKPTFS_IOC_TYPE, 0, struct ckptfs_ioc_version)
#define CKPTFS_IOC_LOAD _IOWR(CKPTFS_IOC_TYPE, 1, struct ckptfs_ioc_load)
#define CKPTFS_IOC_ADD _IOWR(CKPTFS_IOC_TYPE, 2, struct ckptfs_ioc_add)
#define CKPTFS_IOC_RUN _IOWR(CKPTFS_IOC_TYPE, 3, struct ckptfs_ioc_run)
#define CKPTFS_IOC_PROGRESS _IOR(CKPTFS_IOC_TYPE, 4, struct ckptfs_ioc_progress)
/* From another thread: make the handle's running call, if any, fail with ECANCELED. */
#define CKPTFS_IOC_CANCEL _IO(CKPTFS_IOC_TYPE, 5)
#define CKPTFS_IOC_STATUS _IOR(CKPTFS_IOC_TYPE, 6, struct ckptfs_ioc_status)
/*
 * On a checkpoint's directory, for the mount's owner, without flags. WARM holds all of it in the
 * daemon's cache until EVICT, or fails with ENOSPC. EVICT also drops the kernel's copy of its
 * files.
 */
#define CKPTFS_IOC_WARM _IOWR(CKPTFS_IOC_TYPE, 7, struct ckptfs_ioc_run)
#define CKPTFS_IOC_EVICT _IOWR(CKPTFS_IOC_TYPE, 8, struct ckptfs_ioc_run)
/* On a file: fails with the errno and message of the handle's last failed read, if it had one. */
#define CKPTFS_IOC_EXPLAIN _IOR(CKPTFS_IOC_TYPE, 9, struct ckptfs_ioc_result)
#define CKPTFS_IOC_SOURCE _IOR(CKPTFS_IOC_TYPE, 10, struct ckptfs_ioc_source)

#endif
