/* The double's state, its devices and their contexts. */
#include <ctype.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "double.h"

enum { MAX_DEVICES = 8, MAX_DEPTH = 16 };

static struct state private_state;
struct state *state = &private_state;
pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;

static struct CUctx_st contexts[MAX_DEVICES];
static int visible;
static pid_t initialised_by;
static _Thread_local CUcontext stack[MAX_DEPTH];
static _Thread_local int depth;

void misuse(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	fputs("CUDA misuse: ", stderr);
	vfprintf(stderr, format, args);
	fputc('\n', stderr);
	va_end(args);
	abort();
}

static void set_from_environment(_Atomic int64_t *field, const char *name)
{
	char variable[64];
	const char *value;

	snprintf(variable, sizeof(variable), "FAKE_CUDA_%s", name);
	for (char *c = variable; *c; c++)
		*c = (char)toupper(*c);
	value = getenv(variable);
	if (value)
		*field = strtoll(value, NULL, 10);
}

/* Writes the file with raw system calls, which the fault shim does not count. */
static void share_state(const char *folder)
{
	char path[PATH_MAX];
	AUTO_CLOSE int fd = -1;

	snprintf(path, sizeof(path), "%s/%d", folder, getpid());
	fd = (int)syscall(SYS_openat, AT_FDCWD, path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
	if (fd < 0 || syscall(SYS_write, fd, state, sizeof(*state)) != sizeof(*state))
		misuse("cannot write %s: %m", path);
	state = mmap(NULL, sizeof(*state), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (state == MAP_FAILED)
		misuse("cannot map %s: %m", path);
}

__attribute__((constructor)) static void set_up_state(void)
{
	const char *folder = getenv("FAKE_CUDA_STATE");

#define X(name) #name " "
	strcpy(state->names, STATE_FIELDS(X));
#undef X
	state->devices = 1;
	state->major = 9;
	state->max_pitch = INT_MAX;
#define X(name) set_from_environment(&state->name, #name);
	STATE_FIELDS(X)
#undef X
	if (folder)
		share_state(folder);
}

static CUresult count_call(void)
{
	int64_t call = ++state->calls;

	if (call == state->fatal_at)
		state->fatal = 1;
	return call == state->fail_at ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult enter(void)
{
	return initialised_by == getpid() ? count_call() : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult enter_context(void)
{
	CHECK(enter());
	if (state->fatal)
		return CUDA_ERROR_ILLEGAL_ADDRESS;
	return current_context() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUcontext current_context(void)
{
	return depth && stack[depth - 1]->retains ? stack[depth - 1] : NULL;
}

CUcontext primary_context(CUdevice ordinal)
{
	return ordinal >= 0 && ordinal < visible ? &contexts[ordinal] : NULL;
}

/* As in the driver, the list ends at the first entry that names no device. */
static void find_devices(void)
{
	const char *list = getenv("CUDA_VISIBLE_DEVICES");
	char *end = NULL;

	for (visible = 0; visible < MIN(state->devices, MAX_DEVICES); visible++) {
		long device = list ? strtol(list, &end, 10) : visible;

		if ((list && end == list) || device < 0 || device >= state->devices)
			break;
		contexts[visible] = (struct CUctx_st){ .device = (int)device, .ordinal = visible };
		if (list)
			list = end + (*end == ',');
	}
}

CUresult cuInit(unsigned flags)
{
	LOCKED(&driver_lock);

	if (initialised_by)
		return enter();
	CHECK(count_call());
	if (flags)
		return CUDA_ERROR_INVALID_VALUE;
	find_devices();
	if (!visible)
		return CUDA_ERROR_NO_DEVICE;
	initialised_by = getpid();
	return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version)
{
	*version = CUDA_VERSION;
	return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name)
{
#define NAME(code)             \
	case code:             \
		*name = #code; \
		return CUDA_SUCCESS
	switch (error) {
		NAME(CUDA_SUCCESS);
		NAME(CUDA_ERROR_INVALID_VALUE);
		NAME(CUDA_ERROR_OUT_OF_MEMORY);
		NAME(CUDA_ERROR_NOT_INITIALIZED);
		NAME(CUDA_ERROR_DEVICE_UNAVAILABLE);
		NAME(CUDA_ERROR_NO_DEVICE);
		NAME(CUDA_ERROR_INVALID_DEVICE);
		NAME(CUDA_ERROR_INVALID_CONTEXT);
		NAME(CUDA_ERROR_MAP_FAILED);
		NAME(CUDA_ERROR_OPERATING_SYSTEM);
		NAME(CUDA_ERROR_INVALID_HANDLE);
		NAME(CUDA_ERROR_NOT_FOUND);
		NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
		NAME(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
		NAME(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
		NAME(CUDA_ERROR_NOT_SUPPORTED);
	default:
		*name = NULL;
		return CUDA_ERROR_INVALID_VALUE;
	}
#undef NAME
}

static CUresult enter_device(CUdevice device)
{
	CHECK(enter());
	return primary_context(device) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

#define ENTER_DEVICE(device)  \
	LOCKED(&driver_lock); \
	CHECK(enter_device(device))

CUresult cuDeviceGetCount(int *count)
{
	ENTER();
	*count = visible;
	return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
	ENTER_DEVICE(ordinal);
	*device = ordinal;
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice device)
{
	ENTER_DEVICE(device);
	snprintf(name, (size_t)len, "Test double %d", contexts[device].device);
	return CUDA_SUCCESS;
}

/* They differ only in the last byte, after a zero. */
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device)
{
	ENTER_DEVICE(device);
	*uuid = (CUuuid){ "test double" };
	uuid->bytes[15] = (char)(contexts[device].device + 1);
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int len, CUdevice device)
{
	ENTER_DEVICE(device);
	snprintf(id, (size_t)len, "0000:%02X:00.0", 0xE0 + contexts[device].device);
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
	ENTER_DEVICE(device);
	if (attribute == CU_DEVICE_ATTRIBUTE_MAX_PITCH)
		*value = (int)state->max_pitch;
	else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
		*value = (int)state->major;
	else if (attribute == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)
		*value = 1;
	else
		misuse("the double lacks device attribute %d", attribute);
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
	ENTER_DEVICE(device);
	if (state->fatal)
		return CUDA_ERROR_ILLEGAL_ADDRESS;
	if (state->exclusive)
		return CUDA_ERROR_DEVICE_UNAVAILABLE;
	*context = &contexts[device];
	if (!(*context)->retains++) {
		state->contexts++;
		state->contexts_made++;
	}
	return CUDA_SUCCESS;
}

/* A call that gives something back does so even when it is told to fail: no caller could help it.
 */
CUresult cuDevicePrimaryCtxRelease(CUdevice device)
{
	LOCKED(&driver_lock);
	CUresult result = enter();
	CUcontext context = primary_context(device);

	if (result == CUDA_ERROR_NOT_INITIALIZED)
		return result;
	if (!context || !context->retains)
		misuse("released a context that was not retained");
	if (!--context->retains) {
		streams_end(context);
		regions_end(context);
		state->contexts--;
	}
	return result;
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags)
{
	ENTER_DEVICE(device);
	return flags & ~(unsigned)CU_CTX_FLAGS_MASK ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
	LOCKED(&driver_lock);

	if (initialised_by != getpid())
		return CUDA_ERROR_NOT_INITIALIZED;
	if (!context || !context->retains)
		misuse("pushed a context that is not alive");
	if (depth == MAX_DEPTH)
		misuse("contexts are pushed and never popped");
	stack[depth++] = context;
	return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
	if (!depth)
		return CUDA_ERROR_INVALID_CONTEXT;
	depth--;
	if (context)
		*context = stack[depth];
	return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
	static _Thread_local CUstreamCaptureMode current;
	CUstreamCaptureMode before = current;

	current = *mode;
	*mode = before;
	return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
	*context = depth ? stack[depth - 1] : NULL;
	return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value)
{
	ENTER_CONTEXT();
	(void)value;
	return limit < CU_LIMIT_MAX ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
