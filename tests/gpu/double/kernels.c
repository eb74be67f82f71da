/* The double's module. A launch is checked when it is queued, and runs when it is waited for. */
#include "double.h"

/* Of the encoder, only the part that goes run by run, as the kernel does. */
#define SIMD_MAX_BITS 0
#include "codec/encode.c" /* NOLINT(bugprone-suspicious-include) */
#include "kernels.h"

#define FATBIN_MAGIC 0xba55ed50U

enum kernel { DELIVER, ENCODE, UPDATE, FINGERPRINT, KERNEL_COUNT };

struct CUfunc_st {
	enum kernel kernel;
	int shared_limit;
	CUcontext context;
};

struct CUmod_st {
	struct CUfunc_st functions[KERNEL_COUNT];
};

struct launch {
	struct work work;
	unsigned frames;
	union {
		struct gpu_delivery delivery;
		struct gpu_encoding encoding;
		uint64_t table;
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
	for (enum kernel kernel = 0; kernel < KERNEL_COUNT; kernel++)
		(*module)->functions[kernel] = (struct CUfunc_st){ kernel, 0, current_context() };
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
	static const char *const names[] = { "deliver", "encode", "update", "fingerprint" };

	ENTER_CONTEXT();
	for (enum kernel kernel = 0; kernel < KERNEL_COUNT; kernel++) {
		*function = &module->functions[kernel];
		if (!strcmp(name, names[kernel]))
			return CUDA_SUCCESS;
	}
	return CUDA_ERROR_NOT_FOUND;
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

/* With a `width`, it adds. */
static void move(const struct launch *launch, const struct gpu_move *move, const uint8_t *frame,
		 uint32_t width, int use)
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
	if (width && (width > move->from_size || move->from_size != move->to_size))
		misuse("a move would split or cast a difference");
	for (uint32_t cell = 0; frame && cell < move_cells(move); cell++) {
		if (width)
			move_add(move, cell, frame, to, width);
		else
			move_cell(move, cell, frame, to);
	}
}

/* Returns their width, if it runs. */
static uint32_t add_changes(const struct launch *launch, const struct gpu_frame *frame,
			    uint8_t *shared, int use)
{
	uint32_t length = frame->changes_length;
	const uint8_t *changes =
		length ? reach(launch, frame->changes, length, FRAME_ALIGN, true, use) : NULL;

	return shared && length ? apply_as_kernel(changes, length, shared) : 0;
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
		add_changes(launch, frame, run ? shared : NULL, use);
		for (unsigned m = frame->first_move; m < frame->end_move; m++)
			move(launch, &launch->delivery.moves[m], run ? shared : NULL, 0, use);
	}
}

static void update(const struct work *work, int use, bool run)
{
	const struct launch *launch = (const struct launch *)work;
	const struct gpu_delivery *table = (const struct gpu_delivery *)reach(
		launch, launch->table, launch->frames / KERNEL_FRAMES * sizeof(*table), 8, true,
		use);
	_Alignas(FRAME_ALIGN) uint8_t shared[FRAME_SIZE];

	for (unsigned f = 0; f < launch->frames; f++) {
		const struct gpu_delivery *delivery = &table[f / KERNEL_FRAMES];
		const struct gpu_frame *frame = &delivery->frames[f % KERNEL_FRAMES];
		uint32_t width;

		if (frame->length || frame->end_move > KERNEL_MOVES ||
		    !frame->changes_length != (frame->first_move >= frame->end_move))
			misuse("a frame of an update is impossible");
		if (run && frame->changes_length)
			memset(shared, 0, sizeof(shared));
		width = add_changes(launch, frame, run ? shared : NULL, use);
		for (unsigned m = frame->first_move; m < frame->end_move; m++)
			move(launch, &delivery->moves[m], run ? shared : NULL, width, use);
	}
}

static void fingerprint(const struct work *work, int use, bool run)
{
	const struct launch *launch = (const struct launch *)work;
	struct gpu_region *table = (struct gpu_region *)reach(
		launch, launch->table, launch->frames * sizeof(*table), 8, true, use);

	for (struct gpu_region *it = table; it < table + launch->frames; it++) {
		uint64_t span = (it->rows - 1) * it->pitch + (uint64_t)it->cells * it->cell_size;
		const uint8_t *bytes = reach(launch, it->address, span, it->cell_size, false, use);

		if (it->pitch % it->cell_size)
			misuse("a region's rows are not aligned");
		if (run)
			it->sum = 0;
		for (uint32_t cell = 0; run && cell < it->rows * it->cells; cell++)
			it->sum += region_term(it, bytes, cell);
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
	static const struct {
		void (*run)(const struct work *work, int use, bool run);
		unsigned most_blocks, shared;
		size_t argument_size;
	} kernels[] = {
		{ deliver, KERNEL_FRAMES, KERNEL_SHARED, sizeof(struct gpu_delivery) },
		{ encode, KERNEL_SOURCES, KERNEL_SHARED, sizeof(struct gpu_encoding) },
		{ update, INT32_MAX, KERNEL_SHARED, sizeof(uint64_t) },
		{ fingerprint, INT32_MAX, 0, sizeof(uint64_t) },
	};
	const __typeof__(*kernels) *kernel = &kernels[function->kernel];

	ENTER_CONTEXT();
	struct launch *launch;

	if (!blocks || blocks > kernel->most_blocks || threads != KERNEL_THREADS || extra ||
	    grid_y * grid_z * block_y * block_z != 1 || shared != kernel->shared ||
	    (int)shared > function->shared_limit || function->context != current_context())
		misuse("a kernel was launched in a shape or context that it cannot take");
	launch = calloc(1, sizeof(*launch));
	if (!launch)
		return CUDA_ERROR_OUT_OF_MEMORY;
	launch->work = (struct work){ kernel->run, current_context() };
	launch->frames = blocks;
	memcpy(&launch->delivery, arguments[0], kernel->argument_size);
	state->launches++;
	return stream_queue_work(stream, &launch->work);
}
