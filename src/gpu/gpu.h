/*
 * CUDA devices, through the driver API, which is loaded when first needed. Whatever shows that a
 * GPU cannot be used at all is -ENODEV: no driver, a build without CUDA, a dead context.
 * Any thread may call these; each leaves the thread's current context as it found it.
 */
#pragma once

#include <ckptfs/ioctl.h>

#include "base/error.h"

struct gpus;	  /* the devices that one engine has opened */
struct gpu;	  /* one of them; valid until gpus_close() */
struct gpu_queue; /* for one thread at a time */

/* `daemon`: the contexts are ours alone, so make them small and have waiting threads yield. */
struct gpus *gpus_new(bool daemon);
/* Lets go of every context and stream. Nothing may be using them, and nothing may be pinned. */
void gpus_close(struct gpus *gpus);
void gpus_free(struct gpus *gpus);
/* How many devices are open. */
size_t gpus_count(struct gpus *gpus);
/* Whether a call has failed since gpus_close(), so that a context may be dead. */
bool gpus_failed(struct gpus *gpus);

int gpu_by_ordinal(struct gpus *gpus, int ordinal, struct gpu **out, struct ckptfs_error *err);
int gpu_by_uuid(struct gpus *gpus, const uint8_t uuid[16], struct gpu **out,
		struct ckptfs_error *err);
int gpu_ordinal(const struct gpu *gpu);
const char *gpu_name(const struct gpu *gpu);
/* -1 if unknown. */
int gpu_numa_node(const struct gpu *gpu);

/* The allocation that holds a device address. */
struct gpu_allocation {
	struct gpu *gpu;
	uint64_t base, size;
	bool exportable; /* by legacy IPC */
	void *context;	 /* that it was made in, if that is not the device's primary context */
};

/* -EINVAL if `address` is not device memory. */
int gpu_find_allocation(struct gpus *gpus, uint64_t address, struct gpu_allocation *out,
			struct ckptfs_error *err);
int gpu_alloc(struct gpu *gpu, uint64_t size, uint64_t *address, struct ckptfs_error *err);
void gpu_free(struct gpu *gpu, uint64_t address);

/* Fills in the handle and device of an exportable allocation. */
int gpu_export(struct gpu *gpu, uint64_t base, struct ckptfs_ioc_buffer *buffer,
	       struct ckptfs_error *err);
/* Maps another process's allocation. */
int gpu_import(struct gpu *gpu, const struct ckptfs_ioc_buffer *buffer, struct gpu_allocation *out,
	       struct ckptfs_error *err);
void gpu_unimport(const struct gpu_allocation *import);

/* Page-locks host memory for every device. False if refused: copies still work, more slowly. */
bool gpu_pin(struct gpu *gpu, void *data, size_t size);
void gpu_unpin(struct gpu *gpu, void *data);

struct caller_stream {
	int device; /* its ordinal */
	void *stream;
};

struct caller_streams {
	ARRAY(struct caller_stream) named;
};

static inline int caller_streams_add(struct caller_streams *streams, int device, void *stream,
				     struct ckptfs_error *err)
{
	struct caller_stream *added = ARRAY_PUSH(&streams->named);

	if (!added)
		return error_no_memory(err);
	*added = (struct caller_stream){ device, stream };
	return 0;
}

/*
 * Waits until no queued kernel can be using memory like this allocation's: for the streams named
 * for its device, or else for its whole context, which spoils a graph that any thread is capturing.
 */
int gpu_wait_for_caller(const struct gpu_allocation *allocation,
			const struct caller_streams *streams, struct ckptfs_error *err);

enum gpu_direction { GPU_UPLOAD, GPU_DOWNLOAD, GPU_WITHIN };

/* `height` rows of `width` bytes. Pitches matter only with several rows. */
struct gpu_rows {
	uint64_t to, from;
	uint64_t width, height;
	uint64_t to_pitch, from_pitch;
};

int gpu_queue_take(struct gpu *gpu, struct gpu_queue **out, struct ckptfs_error *err);
/* Holds small uploads back to travel together, which is slower if their source is not pinned. */
void gpu_queue_batch(struct gpu_queue *queue);
/* Waits for its copies, whatever has failed, and frees it. */
void gpu_queue_return(struct gpu_queue *queue);
/* Queues a copy, in no order with the others. */
int gpu_queue_copy(struct gpu_queue *queue, enum gpu_direction direction,
		   const struct gpu_rows *rows, struct ckptfs_error *err);

struct gpu_delivery;
struct gpu_encoding;
struct gpu_region;

/* Loads the kernels at the first call. False if the build, the driver or the device lacks them. */
bool gpu_has_kernels(struct gpu *gpu);
/* Each queues a kernel of gpu/kernels.h on so many frames, in no order with anything else. */
int gpu_queue_deliver(struct gpu_queue *queue, const struct gpu_delivery *delivery, unsigned frames,
		      struct ckptfs_error *err);
int gpu_queue_encode(struct gpu_queue *queue, const struct gpu_encoding *encoding, unsigned frames,
		     struct ckptfs_error *err);
/* These take arrays in pinned memory, which the kernel uses until it has been waited for. */
int gpu_queue_update(struct gpu_queue *queue, const struct gpu_delivery *deliveries, unsigned count,
		     struct ckptfs_error *err);
int gpu_queue_fingerprint(struct gpu_queue *queue, struct gpu_region *regions, unsigned count,
			  struct ckptfs_error *err);

/* Starts the copies held back. A later wait need not outlast what others queue after this. */
int gpu_queue_flush(struct gpu_queue *queue, struct ckptfs_error *err);
/* Flushes and waits. Even after a failure, no copy or kernel is in flight. */
int gpu_queue_wait(struct gpu_queue *queue, struct ckptfs_error *err);
