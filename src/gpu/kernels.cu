/*
 * The kernels read and write pinned memory themselves, so they need no memory on the device. Each
 * block keeps its frame in FRAME_SIZE bytes of shared memory, coded or not, and changes after it.
 */
#include "gpu/kernels.h"

#define WARP 32
#define ALL_LANES 0xffffffffU
#define CACHE_LINE 128
#define TOPS 256
#define RUN_VECTORS (RANK_RUN / sizeof(uint4))

extern __shared__ uint4 vectors[];

PORTABLE uint8_t *shared_frame(void)
{
	return (uint8_t *)vectors;
}

/* The sum over this lane and those before it. */
PORTABLE uint32_t sum_in_warp(uint32_t sum)
{
	for (uint32_t step = 1; step < WARP; step *= 2) {
		uint32_t below = __shfl_up_sync(ALL_LANES, sum, step);

		sum += threadIdx.x % WARP >= step ? below : 0;
	}
	return sum;
}

/* The sum over the threads before this one. Each call of a kernel has its own `round`. */
PORTABLE uint32_t sum_before(uint32_t mine, int round)
{
	__shared__ uint32_t warps[RANK_ROUNDS][WARP];
	uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, sum = sum_in_warp(mine);

	if (lane == WARP - 1)
		warps[round][warp] = sum;
	__syncthreads();
	return sum - mine + __reduce_add_sync(ALL_LANES, lane < warp ? warps[round][lane] : 0);
}

/* Where a thread's vector `i` lies in a frame, such that each warp fetches whole cache lines. */
PORTABLE uint32_t fetched_at(uint64_t frame, uint32_t i)
{
	return (uint32_t)((i * KERNEL_THREADS + threadIdx.x) * sizeof(uint4) - frame % CACHE_LINE) %
	       FRAME_SIZE;
}

/* Fills the frame with the bytes from `begin` to `end`, among zeros. All loads start at once. */
PORTABLE void fetch(uint64_t from, uint32_t begin, uint32_t end)
{
	uint4 fetched[RUN_VECTORS];

	PORTABLE_UNROLL
	for (uint32_t i = 0; i < RUN_VECTORS; i++) {
		uint32_t at = fetched_at(from, i);

		fetched[i] = at >= begin && at < end ? *(const uint4 *)(from + at) : uint4();
	}
	PORTABLE_UNROLL
	for (uint32_t i = 0; i < RUN_VECTORS; i++)
		vectors[fetched_at(from, i) / sizeof(uint4)] = fetched[i];
	__syncthreads();
}

/* Replaces the frame with each thread's run, once all have done with it. */
PORTABLE void replace_frame(const uint32_t run[RANK_RUN_WORDS])
{
	__syncthreads();
	PORTABLE_UNROLL
	for (uint32_t i = 0; i < RUN_VECTORS; i++)
		vectors[threadIdx.x * RUN_VECTORS + i] = { run[4 * i], run[4 * i + 1],
							   run[4 * i + 2], run[4 * i + 3] };
	__syncthreads();
}

template <uint32_t width> PORTABLE void decode_frame(void)
{
	const uint8_t *frame = shared_frame();
	const struct rank_head *head = (const struct rank_head *)frame;
	const struct rank_layout layout = rank_layout_of(head);
	struct rank_place place = { { threadIdx.x * (RANK_RUN / width) } };
	bool has_run = place.at[0] < head->count;
	uint32_t run[RANK_RUN_WORDS] = { 0 }, mine = has_run ? RANK_RUN / width : 0;

	PORTABLE_UNROLL
	for (int r = 0; r < RANK_ROUNDS; r++) {
		mine = rank_count_asks(frame + layout.round[r], place.at[r], mine);
		place.at[r + 1] = sum_before(mine, r);
	}
	if (has_run)
		rank_decode_run(frame, &layout, &place, width, run);
	replace_frame(run);
}

/* The sum over the lanes before this one, to which `*carry` is added. It gets that over all. */
PORTABLE uint32_t lanes_before(uint32_t mine, uint32_t *carry)
{
	uint32_t sum = sum_in_warp(mine) + *carry;

	*carry = __shfl_sync(ALL_LANES, sum, WARP - 1);
	return sum - mine;
}

/* A warp applies its slice of each word of a frame's marks, with a lane for each word. */
PORTABLE void apply_changes(const uint8_t *changes, const struct changes_layout *layout,
			    uint32_t slice, uint32_t slices)
{
	struct changes_place passed = { 0, 0, 0 };

	for (uint32_t first = 0; first < layout->mark_words; first += WARP) {
		uint32_t word = first + threadIdx.x % WARP;
		uint32_t count =
			word < layout->mark_words ? count_ones(changes_marks(changes, word)) : 0;
		struct changes_place place = { lanes_before(count, &passed.at), 0, 0 },
				     mine = place;

		changes_skip(changes, layout, &mine, count);
		place.narrow = lanes_before(mine.narrow, &passed.narrow);
		place.wide = lanes_before(mine.wide, &passed.wide);
		if (count)
			apply_slice(changes, layout, word, place, slice, slices, shared_frame());
	}
}

/* Adds the changes to the frame, as many at a time as fit beside it, and returns their width. */
PORTABLE uint32_t add_changes(uint64_t from, uint32_t length)
{
	const uint8_t *window = shared_frame() + FRAME_SIZE;
	uint32_t width = 0;

	while (length) {
		uint32_t size = min(length, CHANGES_MAX), at = 0, slices = KERNEL_SLICES;

		for (uint32_t i = threadIdx.x; i < size / sizeof(uint4); i += KERNEL_THREADS)
			vectors[FRAME_SIZE / sizeof(uint4) + i] = ((const uint4 *)from)[i];
		__syncthreads();
		width = ((const struct changes_head *)window)->width;
		/* The frames are about as long as the first, and fewer of them get more warps each.
		 */
		for (uint32_t first = changes_layout_of((const struct changes_head *)window).length;
		     slices > 1 && slices * (size / first) > KERNEL_THREADS / WARP;)
			slices /= 2;
		for (uint32_t turn = 0; at < size; turn += slices) {
			const uint32_t slice =
				(threadIdx.x / WARP - turn) % (KERNEL_THREADS / WARP);
			const struct changes_layout layout =
				changes_layout_of((const struct changes_head *)(window + at));

			if (at + layout.length > size)
				break;
			if (slice < slices)
				apply_changes(window + at, &layout, slice, slices);
			at += layout.length;
		}
		from += at;
		length -= at;
		__syncthreads();
	}
	return width;
}

extern "C" __global__ void __launch_bounds__(KERNEL_THREADS)
	deliver(const __grid_constant__ struct gpu_delivery delivery)
{
	const struct gpu_frame *frame = &delivery.frames[blockIdx.x];

	fetch(frame->data, frame->skip, frame->length);
	if (frame->coded) {
		uint32_t width = ((const struct rank_head *)shared_frame())->format.width;

		if (width == 1)
			decode_frame<1>();
		else if (width == 2)
			decode_frame<2>();
		else
			decode_frame<4>();
	}
	add_changes(frame->changes, frame->changes_length);
	for (uint32_t i = frame->first_move; i < frame->end_move; i++) {
		const struct gpu_move move = delivery.moves[i];

		for (uint32_t cell = threadIdx.x; cell < move_cells(&move); cell += KERNEL_THREADS)
			move_cell(&move, cell, shared_frame(), (uint8_t *)move.to);
	}
}

/* Copies a small struct from pinned memory, so that it crosses the link once. */
PORTABLE void fetch_words(void *to, const void *from, uint32_t size)
{
	if (threadIdx.x < size / sizeof(word64))
		((word64 *)to)[threadIdx.x] = ((const word64 *)from)[threadIdx.x];
}

/* It mostly waits for the link, so a second block at a time is worth more than registers. */
#if __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
#define UPDATE_BLOCKS 2
#else
#define UPDATE_BLOCKS 1
#endif

extern "C" __global__ void __launch_bounds__(KERNEL_THREADS, UPDATE_BLOCKS)
	update(const struct gpu_delivery *deliveries)
{
	const struct gpu_delivery *delivery = &deliveries[blockIdx.x / KERNEL_FRAMES];
	__shared__ struct gpu_move moves[KERNEL_MOVES];
	__shared__ struct gpu_frame frame;
	uint32_t count, width;

	fetch_words(&frame, &delivery->frames[blockIdx.x % KERNEL_FRAMES], sizeof(frame));
	for (uint32_t i = 0; i < RUN_VECTORS; i++)
		vectors[i * KERNEL_THREADS + threadIdx.x] = uint4();
	__syncthreads();
	count = frame.end_move - frame.first_move;
	fetch_words(moves, &delivery->moves[frame.first_move], count * sizeof(*moves));
	width = add_changes(frame.changes, frame.changes_length);
	for (const struct gpu_move *move = moves; move < moves + count; move++)
		for (uint32_t cell = threadIdx.x; cell < move_cells(move); cell += KERNEL_THREADS)
			move_add(move, cell, shared_frame(), (uint8_t *)move->to, width);
}

extern "C" __global__ void __launch_bounds__(KERNEL_THREADS) fingerprint(struct gpu_region *regions)
{
	__shared__ struct gpu_region shared;
	__shared__ unsigned long long total;
	unsigned long long sum = 0;

	fetch_words(&shared, &regions[blockIdx.x], sizeof(shared));
	if (threadIdx.x == 0)
		total = 0;
	__syncthreads();

	const struct gpu_region region = shared;

#pragma unroll 4
	for (uint32_t cell = threadIdx.x; cell < region.rows * region.cells; cell += KERNEL_THREADS)
		sum += region_term(&region, (const uint8_t *)region.address, cell);
	for (uint32_t step = WARP / 2; step; step /= 2)
		sum += __shfl_down_sync(ALL_LANES, sum, step);
	if (threadIdx.x % WARP == 0)
		atomicAdd(&total, sum);
	__syncthreads();
	if (threadIdx.x == 0)
		regions[blockIdx.x].sum = total;
}

/* Fills in the head's symbols, and the spelling of each top byte. */
PORTABLE void choose_symbols(const uint32_t run[RANK_RUN_WORDS], uint32_t width, bool has_run,
			     struct rank_head *head, uint8_t spellings[TOPS])
{
	__shared__ uint32_t counts[TOPS];
	uint32_t t = threadIdx.x, extra_bits = head->format.extra_bits;

	if (t < TOPS)
		counts[t] = 0;
	__syncthreads();
	if (has_run && t % RANK_SAMPLE == 0) {
		PORTABLE_UNROLL
		for (uint32_t i = 0; i < RANK_RUN / width; i++) {
			uint32_t top = rank_top(rank_item(run, i, width), width);

			atomicAdd(&counts[rank_symbol(top, extra_bits)], 1);
		}
	}
	__syncthreads();
	if (t < TOPS) {
		uint32_t symbol = rank_symbol(t, extra_bits), rank = 0;

		for (uint32_t other = 0; other < TOPS; other += 1U << extra_bits)
			rank += rank_key(other, counts[other]) > rank_key(symbol, counts[symbol]);
		spellings[t] = (uint8_t)rank_spelling(rank);
		if (t == symbol && rank < RANK_SYMBOLS)
			head->symbols[rank] = (uint8_t)symbol;
	}
	__syncthreads();
}

/* Codes the frame in place and returns its length, or leaves it and returns 0. */
template <uint32_t width> PORTABLE uint32_t encode_frame(const struct gpu_source *source)
{
	__shared__ struct rank_head head;
	__shared__ uint8_t spellings[TOPS];
	const uint32_t zeros[RANK_RUN_WORDS] = { 0 };
	bool has_run = threadIdx.x * RANK_RUN < source->size, has_low;
	struct rank_place mine = { { 0 } }, place = { { threadIdx.x * (RANK_RUN / width) } };
	uint32_t run[RANK_RUN_WORDS];

	PORTABLE_UNROLL
	for (uint32_t i = 0; i < RANK_RUN_WORDS; i++)
		run[i] = ((const word32 *)vectors)[threadIdx.x * RANK_RUN_WORDS + i];
	has_low = __syncthreads_or(width == 4 && rank_run_has_low(run));
	if (threadIdx.x == 0)
		head = { source->format, has_low, 0, source->size / width };
	__syncthreads();
	choose_symbols(run, width, has_run, &head, spellings);
	if (has_run)
		rank_measure_run(run, width, spellings, &mine);
	PORTABLE_UNROLL
	for (int r = 0; r < RANK_ROUNDS; r++) {
		place.at[r + 1] = sum_before(mine.at[r + 1], r);
		if (threadIdx.x == KERNEL_THREADS - 1)
			head.asks[r] = (uint16_t)(place.at[r + 1] + mine.at[r + 1]);
	}
	__syncthreads();

	const struct rank_layout layout = rank_layout_of(&head);

	if (!rank_is_worthwhile(layout.length, source->size))
		return 0;
	replace_frame(zeros);
	if (threadIdx.x == 0)
		*(struct rank_head *)shared_frame() = head;
	__syncthreads();
	if (has_run)
		rank_encode_run(shared_frame(), &layout, &place, width, spellings, run);
	__syncthreads();
	return layout.length;
}

extern "C" __global__ void __launch_bounds__(KERNEL_THREADS)
	encode(const __grid_constant__ struct gpu_encoding encoding)
{
	const struct gpu_source *source = &encoding.frames[blockIdx.x];
	uint32_t width = source->format.width, length;

	fetch(source->from, 0, source->size);
	length = width == 1 ? encode_frame<1>(source) :
		 width == 2 ? encode_frame<2>(source) :
			      encode_frame<4>(source);
	for (uint32_t i = threadIdx.x; i * sizeof(uint4) < (length ? length : source->size);
	     i += KERNEL_THREADS)
		((uint4 *)source->to)[i] = vectors[i];
	if (threadIdx.x == 0)
		*(uint32_t *)source->length = length;
}
