/*
 * A stand-in for libcufile.so.0 in its compatibility mode, on top of the driver's double.
 * FAKE_CUFILE chooses a fault: no_start, refuse_files, failed_reads or short_reads.
 */
#include <fcntl.h>
#include <stdio.h>

#include "double.h"

enum { DRIVER_NOT_INITIALIZED = 5001, INVALID_VALUE = 5022, HANDLE_NOT_REGISTERED = 5027 };
enum { DESCRIPTOR_IS_FD = 1, ALLOW_COMPAT_MODE = 1 << 1 };

struct status {
	int error, cuda_error;
};

struct descriptor {
	int type;
	_Alignas(void *) int fd;
	const void *operations;
};

struct properties {
	unsigned version[2];
	size_t sizes[2];
	unsigned status_flags, control_flags, rest[6];
};

#pragma GCC visibility push(default)
struct status cuFileDriverOpen(void);
struct status cuFileDriverClose_v2(void);
struct status cuFileDriverGetProperties(struct properties *properties);
struct status cuFileHandleRegister(void **handle, const struct descriptor *descriptor);
void cuFileHandleDeregister(void *handle);
ssize_t cuFileRead(void *handle, void *base, size_t size, off_t offset, off_t base_offset);
#pragma GCC visibility pop

static _Atomic int opens, handles;

static bool has_fault(const char *name)
{
	return !strcmp(getenv("FAKE_CUFILE") ?: "", name);
}

static void require(bool condition, const char *otherwise)
{
	if (!condition) {
		fprintf(stderr, "cuFile misuse: %s\n", otherwise);
		abort();
	}
}

struct status cuFileDriverOpen(void)
{
	if (has_fault("no_start"))
		return (struct status){ .error = DRIVER_NOT_INITIALIZED };
	opens++;
	return (struct status){ 0 };
}

struct status cuFileDriverClose_v2(void)
{
	int left = --opens;

	require(left > 0 || (left == 0 && !handles), "closed too often, or with files registered");
	return (struct status){ 0 };
}

struct status cuFileDriverGetProperties(struct properties *properties)
{
	*properties = (struct properties){ .control_flags = ALLOW_COMPAT_MODE };
	return (struct status){ 0 };
}

struct status cuFileHandleRegister(void **handle, const struct descriptor *descriptor)
{
	require(opens > 0, "registered a file without opening the driver");
	if (descriptor->type != DESCRIPTOR_IS_FD || descriptor->operations)
		return (struct status){ .error = INVALID_VALUE };
	*handle = has_fault("refuse_files") ? NULL : malloc(sizeof(int));
	if (!*handle)
		return (struct status){ .error = HANDLE_NOT_REGISTERED };
	*(int *)*handle = descriptor->fd;
	handles++;
	return (struct status){ 0 };
}

void cuFileHandleDeregister(void *handle)
{
	require(fcntl(*(int *)handle, F_GETFD) >= 0, "a file was closed while registered");
	handles--;
	free(handle);
}

static bool upload(CUdeviceptr to, const void *from, size_t size)
{
	CUstream stream;
	bool done;

	if (cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING))
		return false;
	done = !cuMemcpyHtoDAsync(to, from, size, stream) && !cuStreamSynchronize(stream);
	cuStreamDestroy(stream);
	return done;
}

/* A failed read scribbles on its destination first, as one that fails halfway may. */
ssize_t cuFileRead(void *handle, void *base, size_t size, off_t offset, off_t base_offset)
{
	size_t skip = (size_t)offset % (4 * KIB), room = round_up(skip + size, 4 * KIB);
	AUTO_FREE uint8_t *bytes = aligned_alloc(4 * KIB, room);
	bool fails = has_fault("failed_reads");
	ssize_t got = bytes ? pread(*(int *)handle, bytes, room, offset - (off_t)skip) : -1;
	CUcontext context;

	require(!cuCtxGetCurrent(&context) && context, "read without a context");
	if (!bytes || got < (ssize_t)skip)
		return -1;
	size = MIN(size, (size_t)got - skip) / (has_fault("short_reads") ? 2 : 1);
	if (fails)
		memset(bytes, 0xEE, room);
	if (!upload((uintptr_t)base + (size_t)base_offset, bytes + skip, size) || fails)
		return -1;
	return (ssize_t)size;
}
