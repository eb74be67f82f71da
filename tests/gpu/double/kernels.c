/* The double's module. A launch is checked when it is queued, and runs when it is waited for. */
#include "double.h"

/* Of the encoder, only the part that goes run by run, as the kernel does. */
#define SIMD_MAX_BITS 0
#include "codec/encode.c" /* NOLINT(bugprone-suspicious-include) */
#include "kernels.h"

#define FATBIN_MAGIC 0xba55ed50U

struct CUfunc_st {
	bool encodes;
	int shared_limit;
	CUcontext context;
};

struct CUmod_st {
	struct CUfunc_st deliver, encode;
};

struct launch {
	struct work work;
	unsigned frames;
	union {
		struct gpu_delivery delivery;
		struct gpu_encoding encoding;
	};
};

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
	ENTER_CONTEXT();
	if (*(const uint32_t *)image != FATBIN_MAGIC)
		misuse("loaded something that nvcc did not make");
	if (state->no_kernels)
		return CUDA_ERROR_NOT_SUPPORTED;
	*module = calloc(1, sizeof(**module));
	if (!*module)
		return CUDA_ERROR_OUT_OF_MEMORY;
	(*module)->deliver.context = (*module)->encode.context = current_context();
	state->modules++;
	return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module)
{
	LOCKED(&driver_lock);
	free(module);
	state->modules--;
	return enter_context();
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
	ENTER_CONTEXT();
	*function = !strcmp(name, "deliver") ? &module->deliver :
		    !strcmp(name, "encode")  ? &module->encode :
					       NULL;
	if (!*function)
		return CUDA_ERROR_NOT_FOUND;
	(*function)->encodes = *function == &module->encode;
	return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value)
{
	ENTER_CONTEXT();
	if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
		misuse("the double lacks function attribute %d", attribute);
	function->shared_limit = value;
	return CUDA_SUCCESS;
}

/* The bytes that a kernel reaches at an address. Adds `use` to the users of their region. */
static uint8_t *reach(const struct launch *launch, uint64_t address, uint64_t size, uint64_t align,
		      bool pinned, int use)
{
	struct region *region = region_at(address);

	if (!region || (region->kind == REGION_PINNED) != pinned || size > region->usable ||
	    address - region->base > region->usable - size || address % align)
		misuse("a kernel reached %" PRIu64 " bytes at %#" PRIx64 ", which it may not", size,
		       address);
	if (!pinned && region->context != launch->work.context)
		misuse("a kernel was queued on another device than its memory");
	region->copies += (unsigned)use;
	return pinned ? as_pointer(address) : region->bytes + (address - region->base);
}

static void move(const struct launch *launch, const struct gpu_move *move, const uint8_t *frame,
		 int use)
{
	uint64_t to_span = move->to_size, from_end = move->from + move->from_size;
	uint64_t to_places = 0, from_places = move->from;
	uint8_t *to;

	for (int d = 0; d < MOVE_DIMS; d++) {
		to_span += move->lasts[d] * move->to_strides[d];
		from_end += (uint64_t)move->lasts[d] * move->from_strides[d];
		to_places |= move->to_strides[d];
		from_places |= move->from_strides[d];
	}
	if (from_end > FRAME_SIZE || from_places % move->from_size || to_places % move->to_size)
		misuse("a move leaves its frame, or is not aligned");
	to = reach(launch, move->to, to_span, move->to_size, false, use);
	for (uint32_t cell = 0; frame && cell < move_cells(move); cell++)
		move_cell(move, cell, frame, to);
}

static void deliver(const struct work *work, int use, bool run)
{
	const struct launch *launch = (const struct launch *)work;
	_Alignas(FRAME_ALIGN) uint8_t shared[FRAME_SIZE];

	for (unsigned f = 0; f < launch->frames; f++) {
		const struct gpu_frame *frame = &launch->delivery.frames[f];
		uint32_t size = frame->length - MIN(frame->skip, frame->length);
		const uint8_t *bytes = size ? reach(launch, frame->data + frame->skip, size,
						    FRAME_ALIGN, true, use) :
					      shared;

		if (frame->length > FRAME_SIZE || size % FRAME_ALIGN ||
		    frame->end_move > KERNEL_MOVES || (frame->coded && (frame->skip || !size)))
			misuse("a frame is impossible");
		if (run && frame->coded) {
			decode_as_kernel(bytes, shared);
			state->frames_decoded++;
		} else if (run) {
			memset(shared, 0, sizeof(shared));
			memmove(shared + frame->skip, bytes, size);
		}
		for (unsigned m = frame->first_move; m < frame->end_move; m++)
			move(launch, &launch->delivery.moves[m], run ? shared : NULL, use);
	}
}

static void encode(const struct work *work, int use, bool run)
{
	const struct launch *launch = (const struct launch *)work;

	for (unsigned f = 0; f < launch->frames; f++) {
		const struct gpu_source *source = &launch->encoding.frames[f];
		uint8_t *from = reach(launch, source->from, source->size, FRAME_ALIGN, false, use);
		uint8_t *to = reach(launch, source->to, source->size, FRAME_ALIGN,
				    !is_device_address(source->to), use);
		word32 *length = (word32 *)reach(launch, source->length, 4, 4, true, use);

		if (!run)
			continue;
		*length = rank_encode_plainly(source->format, from, source->size, to);
		if (!*length)
			memcpy(to, from, source->size);
		state->frames_encoded++;
	}
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
			unsigned threads, unsigned block_y, unsigned block_z, unsigned shared,
			CUstream stream, void **arguments, void **extra)
{
	ENTER_CONTEXT();
	struct launch *launch;

	if (!blocks || blocks > (function->encodes ? KERNEL_SOURCES : KERNEL_FRAMES) ||
	    threads != KERNEL_THREADS || extra || grid_y * grid_z * block_y * block_z != 1 ||
	    shared != FRAME_SIZE || (int)shared > function->shared_limit ||
	    function->context != current_context())
		misuse("a kernel was launched in a shape or context that it cannot take");
	launch = calloc(1, sizeof(*launch));
	if (!launch)
		return CUDA_ERROR_OUT_OF_MEMORY;
	launch->work = (struct work){ function->encodes ? encode : deliver, current_context() };
	launch->frames = blocks;
	memcpy(&launch->delivery, arguments[0],
	       function->encodes ? sizeof(launch->encoding) : sizeof(launch->delivery));
	state->launches++;
	return stream_queue_work(stream, &launch->work);
}
