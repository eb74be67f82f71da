/*
 * A stand-in for libcuda.so.1 that is as unforgiving as the driver is allowed to be. Device
 * addresses fault on the CPU, queued copies happen only when someone waits for them, and whatever
 * the driver leaves undefined aborts the process with a message.
 */
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <sys/queue.h>

#include "base/util.h"

/*
 * A process's switches and counters. Each starts at the value of FAKE_CUDA_<NAME>. If
 * FAKE_CUDA_STATE names a folder, they live in the file <PID> there, where a test reads and
 * changes them while the process runs, and after it has gone.
 */
#define STATE_FIELDS(X)                                                       \
	X(devices)	/* how many the machine has; 1 by default */          \
	X(no_pin)	/* cuMemHostRegister is refused */                    \
	X(no_export)	/* cuIpcGetMemHandle fails */                         \
	X(no_import)	/* cuIpcOpenMemHandle fails */                        \
	X(exclusive)	/* another process has the devices to itself */       \
	X(max_pitch)	/* of a 2-D copy */                                   \
	X(major)	/* of the compute capability */                       \
	X(no_batch)	/* cuMemcpyBatchAsync fails half way */               \
	X(capturing)	/* another thread captures a graph */                 \
	X(fatal)	/* every call in a context fails */                   \
	X(no_kernels)	/* loading a module fails, as with an older driver */ \
	X(fail_at)	/* the call that makes `calls` this number fails */   \
	X(fatal_at)	/* likewise, and sets `fatal` */                      \
	X(delay_us)	/* added to each wait for copies */                   \
	X(stall)	/* waits for copies block while this is set, */       \
	X(stall_device) /* on this device of the machine, from 0 */           \
	X(stalled)	/* threads blocked so */                              \
	X(calls)	/* that could have failed */                          \
	X(contexts)	/* alive now, as are the next seven */                \
	X(events)                                                             \
	X(modules)                                                            \
	X(streams)                                                            \
	X(allocations)                                                        \
	X(imports)                                                            \
	X(pins)                                                               \
	X(in_flight)	 /* copies */                                         \
	X(contexts_made) /* so far, as are the rest */                        \
	X(batches_made)                                                       \
	X(launches)                                                           \
	X(frames_decoded)                                                     \
	X(frames_encoded)                                                     \
	X(imports_made)                                                       \
	X(copies_made)

struct state {
	char names[1024]; /* of the fields, with spaces between */
#define X(name) _Atomic int64_t name;
	STATE_FIELDS(X)
#undef X
};

/* A device has only its primary context. */
struct CUctx_st {
	int device; /* counted on the machine, whatever this process may see */
	int ordinal;
	unsigned retains;
};

enum region_kind { REGION_PLAIN, REGION_IMPORT, REGION_POOL, REGION_VMM, REGION_PINNED };

/* A range of addresses that the driver knows. */
struct region {
	enum region_kind kind;
	uint64_t base, size;
	uint8_t *bytes;
	CUcontext context;
	int segment;	 /* plain and imported: the System V segment that holds the bytes */
	unsigned opens;	 /* imported: not yet closed */
	uint64_t chunk;	 /* VMM: the size of each mapping */
	uint64_t usable; /* from `base`; less than `size` only for VMM */
	unsigned copies; /* queued, from it or to it */
	TAILQ_ENTRY(region) link;
};

extern struct state *state;
extern pthread_mutex_t driver_lock;

_Noreturn void misuse(const char *format, ...) PRINTF_LIKE(1, 2);

#define CHECK(call)                           \
	do {                                  \
		CUresult checked_ = (call);   \
		if (checked_ != CUDA_SUCCESS) \
			return checked_;      \
	} while (0)

/* These give the error that a call must fail with, if any. */
CUresult enter(void);
CUresult enter_context(void);

#define ENTER()               \
	LOCKED(&driver_lock); \
	CHECK(enter())
#define ENTER_CONTEXT()       \
	LOCKED(&driver_lock); \
	CHECK(enter_context())

/* The thread's context, if it is alive. */
CUcontext current_context(void);
/* NULL for an ordinal that this process does not see. */
CUcontext primary_context(CUdevice ordinal);

struct region *region_at(uint64_t address);
bool is_device_address(uint64_t address);
void regions_end(CUcontext context);

/* A kernel, at the start of its allocation. `visit` adds `use` to the users of what it reaches. */
struct work {
	void (*visit)(const struct work *work, int use, bool run);
	CUcontext context;
};

/* Takes the work over. */
CUresult stream_queue_work(CUstream handle, struct work *work);
/* Runs the context's queued copies. */
void streams_drain(CUcontext context);
void streams_end(CUcontext context);
