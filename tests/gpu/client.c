/*
 * A CUDA program that tests steer: it reads a command from each line of stdin, with tabs between
 * the words, and answers "CODE<tab>REQUEST<tab>TEXT". Being a process of its own, it runs under any
 * sanitizer, has its own environment, and can be killed. harness.py is its other half.
 */
#include <ckptfs/ckptfs.h>
#include <cuda.h>
#include <err.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/util.h"

#define CUDA(call)                                                    \
	do {                                                          \
		CUresult result_ = (call);                            \
		if (result_ != CUDA_SUCCESS)                          \
			errx(1, "%s failed with %d", #call, result_); \
	} while (0)

#define VMM_CHUNK (2 * MIB)

enum allocator { PLAIN, VMM, POOL, HOST };

static struct buffer {
	enum allocator allocator;
	int device;
	CUdeviceptr address;
	size_t size;
} buffers[4096];

static struct {
	CUcontext context;
	CUstream stream;
} devices[8];

static struct ckptfs *ckpt;
static struct ckptfs_load *loads[16];
static struct ckptfs_marks *marks;
static struct ckptfs_writer *writer;
static struct ckptfs_staging *staging;
static struct ckptfs_error error; /* its message is also a successful command's answer */
static char *rest;

static const char *word(void)
{
	return strsep(&rest, "\t\n") ?: "";
}

static int64_t number(void)
{
	return strtoll(word(), NULL, 10);
}

/* Numbers with commas between; "-" stands for NULL. */
static const int64_t *list(int64_t terms[CKPTFS_MAX_DIMS], int *count)
{
	char *text = (char *)word();

	*count = 0;
	if (!strcmp(text, "-"))
		return NULL;
	while (*text && *count < CKPTFS_MAX_DIMS)
		terms[(*count)++] = strtoll(text + (*text == ','), &text, 10);
	return terms;
}

#define ANSWER(...) (snprintf(error.message, sizeof(error.message), __VA_ARGS__), 0)

/* The library is called with no current context, and must leave none behind. */
static void enter(int ordinal)
{
	CUdevice device;

	if (devices[ordinal].context) {
		CUDA(cuCtxPushCurrent(devices[ordinal].context));
		return;
	}
	CUDA(cuInit(0));
	CUDA(cuDeviceGet(&device, ordinal));
	CUDA(cuDevicePrimaryCtxRetain(&devices[ordinal].context, device));
	CUDA(cuCtxPushCurrent(devices[ordinal].context));
	CUDA(cuStreamCreate(&devices[ordinal].stream, CU_STREAM_NON_BLOCKING));
}

static int leave(void)
{
	CUcontext context;

	CUDA(cuCtxPopCurrent(&context));
	return 0;
}

/* ---- Buffers ---- */

/* In several chunks, as PyTorch's expandable segments are. */
static void map_vmm(struct buffer *buffer)
{
	CUmemLocation location = { .type = CU_MEM_LOCATION_TYPE_DEVICE, .id = buffer->device };
	CUmemAllocationProp properties = { .type = CU_MEM_ALLOCATION_TYPE_PINNED,
					   .location = location };
	CUmemAccessDesc access = { location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
	size_t size = round_up(buffer->size, VMM_CHUNK);

	CUDA(cuMemAddressReserve(&buffer->address, size, 0, 0, 0));
	for (size_t at = 0; at < size; at += VMM_CHUNK) {
		CUmemGenericAllocationHandle chunk;

		CUDA(cuMemCreate(&chunk, VMM_CHUNK, &properties, 0));
		CUDA(cuMemMap(buffer->address + at, VMM_CHUNK, 0, chunk, 0));
		CUDA(cuMemRelease(chunk));
	}
	CUDA(cuMemSetAccess(buffer->address, size, &access, 1));
}

static int do_alloc(void)
{
	struct buffer *buffer = &buffers[number()];

	buffer->allocator = (enum allocator)number();
	buffer->device = (int)number();
	buffer->size = (size_t)number();
	enter(buffer->device);
	if (buffer->allocator == PLAIN)
		CUDA(cuMemAlloc(&buffer->address, buffer->size));
	else if (buffer->allocator == VMM)
		map_vmm(buffer);
	else if (buffer->allocator == POOL)
		CUDA(cuMemAllocAsync(&buffer->address, buffer->size,
				     devices[buffer->device].stream));
	else
		buffer->address = (uintptr_t)malloc(buffer->size);
	return leave();
}

static int do_free(void)
{
	struct buffer *buffer = &buffers[number()];
	size_t vmm_size = round_up(buffer->size, VMM_CHUNK);

	enter(buffer->device);
	if (buffer->allocator == PLAIN) {
		CUDA(cuMemFree(buffer->address));
	} else if (buffer->allocator == VMM) {
		CUDA(cuMemUnmap(buffer->address, vmm_size));
		CUDA(cuMemAddressFree(buffer->address, vmm_size));
	} else if (buffer->allocator == POOL) {
		CUDA(cuMemFreeAsync(buffer->address, devices[buffer->device].stream));
	} else {
		free((void *)buffer->address);
	}
	return leave();
}

/* Copies between a buffer and a file of its size. An upload may be left queued on the stream. */
static int exchange(bool upload, bool wait)
{
	const struct buffer *buffer = &buffers[number()];
	CUstream stream = devices[buffer->device].stream;
	const char *path = word();
	AUTO_CLOSE int fd = open(path, O_RDWR);
	void *file = mmap(NULL, buffer->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	void *host = (void *)buffer->address;

	if (file == MAP_FAILED)
		err(1, "%s", path);
	enter(buffer->device);
	if (buffer->allocator == HOST)
		memcpy(upload ? host : file, upload ? file : host, buffer->size);
	else if (upload)
		CUDA(cuMemcpyHtoDAsync(buffer->address, file, buffer->size, stream));
	else
		CUDA(cuMemcpyDtoHAsync(file, buffer->address, buffer->size, stream));
	if (wait)
		CUDA(cuStreamSynchronize(stream));
	munmap(file, buffer->size);
	return leave();
}

static int do_put(void)
{
	return exchange(true, true);
}

static int do_queue(void)
{
	return exchange(true, false);
}

static int do_get(void)
{
	return exchange(false, true);
}

/* The IPC handle and the device's UUID, in hexadecimal. */
static int do_export(void)
{
	const struct buffer *buffer = &buffers[number()];
	struct {
		CUipcMemHandle handle;
		CUuuid uuid;
	} name;

	enter(buffer->device);
	CUDA(cuIpcGetMemHandle(&name.handle, buffer->address));
	CUDA(cuDeviceGetUuid(&name.uuid, buffer->device));
	for (size_t i = 0; i < sizeof(name); i++)
		snprintf(&error.message[2 * i], 3, "%02x", ((const uint8_t *)&name)[i]);
	return leave();
}

static int do_free_memory(void)
{
	size_t available, total;

	enter(0);
	CUDA(cuMemGetInfo(&available, &total));
	leave();
	return ANSWER("%zu", available);
}

/* ---- The library ---- */

static int do_open(void)
{
	const char *path = word();
	struct ckptfs_options *options = ckptfs_options_new();
	int rc = options ? 0 : -ENOMEM;

	if (!options)
		strcpy(error.message, "out of memory");
	for (const char *key = word(); *key && !rc; key = word())
		rc = ckptfs_options_set(options, key, word(), &error);
	if (!rc)
		rc = ckptfs_open(path, options, &ckpt, &error);
	ckptfs_options_free(options);
	return rc;
}

static int do_close(void)
{
	for (size_t i = 0; i < COUNT_OF(loads); i++)
		if (loads[i])
			ckptfs_load_free(TAKE(loads[i]));
	if (writer)
		ckptfs_writer_free(TAKE(writer));
	ckptfs_staging_free(TAKE(staging));
	if (ckpt)
		ckptfs_close(TAKE(ckpt));
	return 0;
}

static int do_new(void)
{
	struct ckptfs_load **load = &loads[number()];

	if (*load)
		ckptfs_load_free(TAKE(*load));
	return ckptfs_load_new(ckpt, load, &error);
}

/* A buffer and an offset in it. */
static void *place(enum ckptfs_memory *memory)
{
	const struct buffer *buffer = &buffers[number()];

	*memory = buffer->allocator == HOST ? CKPTFS_MEMORY_HOST : CKPTFS_MEMORY_CUDA;
	return (void *)(buffer->address + (uint64_t)number());
}

/* Names come in hexadecimal, because they may hold any byte. */
static size_t name(char text[4096])
{
	const char *hex = word();
	size_t len = MIN(strlen(hex) / 2, 4096);

	for (size_t i = 0; i < len; i++)
		text[i] = (char)strtol((char[]){ hex[2 * i], hex[2 * i + 1], 0 }, NULL, 16);
	return len;
}

static int do_add(void)
{
	struct ckptfs_load *load = loads[number()];
	int64_t start[CKPTFS_MAX_DIMS], size[CKPTFS_MAX_DIMS], strides[CKPTFS_MAX_DIMS];
	struct ckptfs_request request = { 0 };
	char text[4096];
	size_t len = name(text);
	int count;

	request.tensor = (size_t)ckptfs_tensor_find(ckpt, text, len);
	request.data = place(&request.memory);
	request.capacity = (uint64_t)number();
	request.dtype = ckptfs_dtype_parse(word());
	request.start = list(start, &count);
	request.size = list(size, &count);
	request.strides = list(strides, &count);
	return ckptfs_load_add(load, &request, 1, &error);
}

static int do_after_stream(void)
{
	struct ckptfs_load *load = loads[number()];
	int device = (int)number();

	return ckptfs_load_after_stream(load, device, devices[device].stream, &error);
}

static int do_forget(void)
{
	ckptfs_marks_free(TAKE(marks));
	return 0;
}

/* The load leaves marks and, with a 1, goes on from them. */
static int do_mark(void)
{
	struct ckptfs_load *load = loads[number()];

	if (!marks)
		TRY(ckptfs_marks_new(&marks, &error));
	return (number() ? ckptfs_load_since : ckptfs_load_mark)(load, marks, &error);
}

static int do_start(void)
{
	return ckptfs_load_start(loads[number()], &error);
}

static int do_cancel(void)
{
	ckptfs_load_cancel(loads[number()]);
	return 0;
}

static int do_expect_more(void)
{
	ckptfs_load_expect_more(loads[number()]);
	return 0;
}

static int cancel_midway(void *arg, uint64_t done, uint64_t total)
{
	(void)arg;
	return done > 0 && done < total;
}

static int answer_with_report(const struct ckptfs_load *load, int rc)
{
	const struct ckptfs_load_report *report = ckptfs_load_report(load);

	return rc    ?:
		       ANSWER("%" PRIu64 "\t%" PRIu64 "\t%u\t%s\t%.900s", report->bytes,
			      report->page_cache_bytes, report->ways, report->way,
			      report->fallback);
}

static int do_wait(void)
{
	struct ckptfs_load *load = loads[number()];

	return answer_with_report(
		load, ckptfs_load_wait(load, number() ? cancel_midway : NULL, NULL, &error));
}

static int do_run(void)
{
	struct ckptfs_load *load = loads[number()];

	return answer_with_report(load, ckptfs_load_run(load, &error));
}

static int do_writer(void)
{
	const char *path = word();

	return ckptfs_writer_new(path, (unsigned)number(), NULL, &writer, &error);
}

static int add_source(__typeof__(ckptfs_writer_add_tensor) *add)
{
	int64_t shape[CKPTFS_MAX_DIMS];
	char text[4096];
	struct ckptfs_source source = { .name = text, .name_len = name(text) };

	source.data = place(&source.memory);
	source.dtype = ckptfs_dtype_parse(word());
	source.shape = list(shape, &source.ndim);
	return add(writer, &source, &error);
}

static int do_base(void)
{
	return ckptfs_writer_set_base(writer, word(), &error);
}

static int do_source(void)
{
	return add_source(ckptfs_writer_add_tensor);
}

static int do_steady(void)
{
	return add_source(ckptfs_writer_add_steady);
}

static int do_staging(void)
{
	return ckptfs_staging_new((uint64_t)number(), NULL, &staging, &error);
}

static int do_start_writer(void)
{
	return ckptfs_writer_start(writer, staging, &error);
}

/* Answers with the staging's size. */
static int do_wait_copied(void)
{
	TRY(ckptfs_writer_wait_copied(writer, (unsigned)number(), NULL, NULL, &error));
	snprintf(error.message, sizeof(error.message), "%" PRIu64, ckptfs_staging_size(staging));
	return 0;
}

static int do_writer_after_stream(void)
{
	int device = (int)number();

	return ckptfs_writer_after_stream(writer, device, devices[device].stream, &error);
}

static int do_finish(void)
{
	int rc = ckptfs_writer_finish(writer, NULL, NULL, &error);

	ckptfs_writer_free(TAKE(writer));
	return rc;
}

static int dispatch(const char *verb)
{
#define VERB(text)               \
	{                        \
#text, do_##text \
	}
	static const struct {
		const char *verb;
		int (*run)(void);
	} verbs[] = {
		VERB(alloc),  VERB(free),    VERB(put),		 VERB(queue),
		VERB(get),    VERB(export),  VERB(free_memory),	 VERB(open),
		VERB(close),  VERB(new),     VERB(add),		 VERB(after_stream),
		VERB(start),  VERB(cancel),  VERB(expect_more),	 VERB(wait),
		VERB(run),    VERB(writer),  VERB(forget),	 VERB(mark),
		VERB(base),   VERB(source),  VERB(finish),	 VERB(writer_after_stream),
		VERB(steady), VERB(staging), VERB(start_writer), VERB(wait_copied),
	};

	for (size_t i = 0; i < COUNT_OF(verbs); i++)
		if (!strcmp(verb, verbs[i].verb))
			return verbs[i].run();
	errx(1, "unknown command '%s'", verb);
}

static void ignore_signal(int number)
{
	(void)number;
}

int main(void)
{
	/* Nothing here allocates between commands, so that injected faults fall in the library. */
	static char line[16384], input[BUFSIZ], output[BUFSIZ];
	struct sigaction action = { .sa_handler = ignore_signal, .sa_flags = SA_RESTART };

	setvbuf(stdin, input, _IOLBF, sizeof(input));
	setvbuf(stdout, output, _IOLBF, sizeof(output));
	sigaction(SIGUSR1, &action, NULL);
	while ((rest = fgets(line, sizeof(line), stdin))) {
		CUcontext context = NULL;
		int rc;

		error = (struct ckptfs_error){ .request = -1 };
		rc = dispatch(word());
		cuCtxGetCurrent(&context);
		if (context)
			errx(1, "'%s' left a context current", line);
		printf("%d\t%" PRId64 "\t%s\n", -rc, error.request, error.message);
	}
	return do_close() ?: do_forget();
}
