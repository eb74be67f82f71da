/*
 * Loads one rank's rows of every tensor onto GPU 0 as one plan, from a plain path or a mount,
 * however the checkpoint was sharded. Prints each slice's size and the sum of its bytes.
 *
 *   cc rank_load.c -I"${CUDA_HOME:-/usr/local/cuda}/include" -lcuda -o rank_load \
 *       $(pkg-config --cflags --libs ckptfs)
 *   ./rank_load /mnt/model 1 4
 */
#include <ckptfs/ckptfs.h>
#include <cuda.h>
#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CUDA(call) ((call) == CUDA_SUCCESS ? (void)0 : errx(1, "%s failed", #call))
#define CKPTFS(call) ((call) == 0 ? (void)0 : errx(1, "%s", error.message))

static struct ckptfs_error error;

struct slice {
	const char *name;
	CUdeviceptr data;
	uint64_t bytes;
};

static void *allocate(size_t count, size_t size)
{
	void *memory = calloc(count + 1, size);

	if (!memory)
		err(1, "calloc");
	return memory;
}

/* Negative unless the text is a count. */
static int64_t parse_count(const char *text)
{
	char *end;
	int64_t count = strtol(text, &end, 10);

	return end == text || *end ? -1 : count;
}

/* Gives the rank's part of a tensor a place on the GPU, and adds it to the load. */
static struct slice add_slice(struct ckptfs *ckpt, struct ckptfs_load *load, size_t tensor,
			      int64_t rank, int64_t ranks)
{
	int64_t start[CKPTFS_MAX_DIMS] = { 0 }, size[CKPTFS_MAX_DIMS];
	struct ckptfs_request request = {
		.tensor = tensor, .start = start, .size = size, .memory = CKPTFS_MEMORY_CUDA
	};
	struct ckptfs_tensor_info info;
	struct slice slice;

	ckptfs_tensor_info(ckpt, tensor, &info);
	slice = (struct slice){ .name = info.name, .bytes = info.nbytes };
	if (info.ndim > 0 && info.nbytes) {
		memcpy(size, info.shape, info.ndim * sizeof(size[0]));
		ckptfs_shard(info.shape[0], rank, ranks, &start[0], &size[0]);
		slice.bytes = info.nbytes / info.shape[0] * size[0];
	}
	if (slice.bytes) {
		CUDA(cuMemAlloc(&slice.data, slice.bytes));
		request.data = (void *)slice.data;
		request.capacity = slice.bytes;
		CKPTFS(ckptfs_load_add(load, &request, 1, &error));
	}
	return slice;
}

static void print_and_free(const struct slice *slice)
{
	uint8_t *copy = allocate(slice->bytes, 1);
	uint64_t sum = 0;

	if (slice->bytes) {
		CUDA(cuMemcpyDtoH(copy, slice->data, slice->bytes));
		CUDA(cuMemFree(slice->data));
	}
	for (uint64_t i = 0; i < slice->bytes; i++)
		sum += copy[i];
	printf("%s %" PRIu64 " %" PRIu64 "\n", slice->name, slice->bytes, sum);
	free(copy);
}

int main(int argc, char **argv)
{
	struct ckptfs *ckpt;
	struct ckptfs_load *load;
	struct slice *slices;
	CUdevice device;
	CUcontext context;
	int64_t rank = argc == 4 ? parse_count(argv[2]) : 0;
	int64_t ranks = argc == 4 ? parse_count(argv[3]) : 0;
	size_t count;

	if (rank < 0 || rank >= ranks)
		errx(2, "usage: rank_load CHECKPOINT RANK RANKS");
	CUDA(cuInit(0));
	CUDA(cuDeviceGet(&device, 0));
	CUDA(cuDevicePrimaryCtxRetain(&context, device));
	CUDA(cuCtxPushCurrent(context));

	CKPTFS(ckptfs_open(argv[1], NULL, &ckpt, &error));
	CKPTFS(ckptfs_load_new(ckpt, &load, &error));
	count = ckptfs_tensor_count(ckpt);
	slices = allocate(count, sizeof(*slices));
	for (size_t i = 0; i < count; i++)
		slices[i] = add_slice(ckpt, load, i, rank, ranks);
	CKPTFS(ckptfs_load_run(load, &error));
	fprintf(stderr, "%s\n", ckptfs_load_report(load)->way);

	for (size_t i = 0; i < count; i++)
		print_and_free(&slices[i]);
	free(slices);
	ckptfs_load_free(load);
	ckptfs_close(ckpt);
	return 0;
}
