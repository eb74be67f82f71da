/* ckptfs load: loads a checkpoint, or one rank's part, and says how that went. */
#include <sys/mman.h>

#include "base/memory.h"
#include "cli/bar.h"
#include "cli/command.h"
#include "cli/split.h"
#include "client/checkpoint.h"

#define TENSOR_ALIGN 512

DEFINE_CLEANUP(struct ckptfs_load, ckptfs_load_free)

/* One allocation for all the tensors. */
struct memory {
	struct gpus *gpus;
	struct gpu *gpu; /* NULL for host memory */
	uint64_t address, size;
};

static void memory_free(struct memory *memory)
{
	if (memory->gpu)
		gpu_free(memory->gpu, memory->address);
	else if (memory->address)
		munmap(as_pointer(memory->address), memory->size);
	gpus_free(memory->gpus);
}

static int choose_device(struct memory *memory, const char *device, struct ckptfs_error *err)
{
	int ordinal;

	TRY(parse_device(device ? device : "cuda", &ordinal, err));
	if (ordinal == DEVICE_CPU)
		return 0;
	memory->gpus = gpus_new(false);
	if (!memory->gpus)
		return error_no_memory(err);
	if (gpu_by_ordinal(memory->gpus, ordinal, &memory->gpu, err) == 0)
		return 0;
	if (device)
		return -err->code;
	fprintf(stderr, "ckptfs: loading into host memory: %s\n", err->message);
	return 0;
}

static int allocate(struct memory *memory, struct ckptfs_error *err)
{
	uint64_t available = memory_status().available;
	void *data;

	memory->size = MAX(memory->size, 1);
	if (memory->gpu)
		return error_prefix(
			err, gpu_alloc(memory->gpu, memory->size, &memory->address, err),
			"%s on cuda:%d", human_size(memory->size).text, gpu_ordinal(memory->gpu));
	if (memory->size > available)
		return error_set(err, ENOMEM,
				 "the tensors need %s, but only %s of memory is available",
				 human_size(memory->size).text, human_size(available).text);
	data = mmap(NULL, memory->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (data == MAP_FAILED)
		return error_no_memory(err);
	madvise(data, memory->size, MADV_HUGEPAGE);
	memory->address = (uintptr_t)data;
	return 0;
}

/* Lays the rank's parts out one after another, and adds them to the load if there is one. */
static int lay_out(const struct catalog *catalog, const struct split *split, int64_t rank,
		   struct memory *memory, struct ckptfs_load *load, struct ckptfs_error *err)
{
	uint64_t offset = 0;

	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];
		struct ckptfs_request request = {
			.tensor = i,
			.data = as_pointer(memory->address + offset),
			.memory = memory->gpu ? CKPTFS_MEMORY_CUDA : CKPTFS_MEMORY_HOST,
		};
		struct box box;

		split_box(split, tensor, rank, &box);
		request.start = box.start;
		request.size = box.size;
		request.capacity = dtype_bytes(tensor->dtype, box_volume(box.ndim, box.size));
		if (load)
			TRY(ckptfs_load_add(load, &request, 1, err));
		if (__builtin_add_overflow(offset, round_up(request.capacity, TENSOR_ALIGN),
					   &offset))
			return error_no_memory(err);
	}
	memory->size = MAX(memory->size, offset);
	return 0;
}

static void print_report(const struct ckptfs_load_report *report, size_t tensors,
			 const struct memory *memory, double seconds)
{
	printf("loaded %zu tensor%s, %s, into ", tensors, tensors == 1 ? "" : "s",
	       human_size(report->bytes).text);
	if (memory->gpu)
		printf("cuda:%d (%s)", gpu_ordinal(memory->gpu), gpu_name(memory->gpu));
	else
		printf("host memory");
	printf(" in %.*f s, %s/s\n", seconds < 0.1 ? 4 : 3, seconds,
	       human_size((uint64_t)((double)report->bytes / seconds)).text);
	printf("way: %s\n", report->way);
	if (*report->fallback)
		printf("the daemon did not upload: %s\n", report->fallback);
	if (!(report->ways & CKPTFS_WAY_MOUNT_READ))
		printf("read: %s from disk, %s from the page cache, %s from ckptfs's cache\n",
		       human_size(report->disk_bytes).text,
		       human_size(report->page_cache_bytes).text,
		       human_size(report->cache_bytes).text);
}

static int run_with_bar(struct ckptfs_load *load, struct ckptfs_error *err)
{
	struct cli_bar bar;
	int rc;

	cli_bar_begin(&bar, "loading");
	rc = ckptfs_load_start(load, err);
	if (rc == 0)
		rc = ckptfs_load_wait(load, cli_bar_update, &bar, err);
	cli_bar_end(&bar);
	return rc;
}

static int run(const struct args *args, struct ckptfs_error *err)
{
	CLEANUP(memory_free) struct memory memory = { 0 };
	CLEANUP(ckptfs_closep) struct ckptfs *ckpt = NULL;
	CLEANUP(ckptfs_load_freep) struct ckptfs_load *load = NULL;
	CLEANUP(split_free) struct split split = { 0 };
	uint64_t rank = 0, started = now_ns();
	double opening;

	TRY(ckptfs_open(args->operands[0], args->options, &ckpt, err));
	opening = (double)(now_ns() - started) / NS_PER_S;
	TRY(split_parse(&split, args, ckpt->catalog, err));
	if (args_flag(args, "rank"))
		TRY(parse_number("--rank", args_flag(args, "rank"), 0, (uint64_t)split.ways - 1,
				 &rank, err));
	TRY(choose_device(&memory, args_flag(args, "device"), err));
	TRY(lay_out(ckpt->catalog, &split, (int64_t)rank, &memory, NULL, err));
	TRY(allocate(&memory, err));
	TRY(ckptfs_load_new(ckpt, &load, err));
	TRY(lay_out(ckpt->catalog, &split, (int64_t)rank, &memory, load, err));
	TRY(run_with_bar(load, err));
	print_report(ckptfs_load_report(load), ckptfs_tensor_count(ckpt), &memory,
		     opening + ckptfs_load_report(load)->seconds);
	return 0;
}

const struct command command_load = {
	.name = "load",
	.operands = "SOURCE",
	.summary = "load the tensors, and report the time and the way taken",
	.details = "Loads the tensors into GPU or host memory, reports the time to open and load\n"
		   "them and the way that they took, and frees them again.",
	.min_operands = 1,
	.max_operands = 1,
	.takes = TAKES_OPTIONS,
	.flags =
		(const struct flag[]){
			{ "device", 0, "DEVICE",
			  "cpu or cuda:N; by default the first GPU, if there is one" },
			{ "rank", 0, "K", "load only this rank's part, counting from 0" },
			SPLIT_FLAGS,
			{ 0 },
		},
	.run = run,
};
