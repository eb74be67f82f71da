/*
 * The kernels read and write pinned memory themselves, so they need no memory on the device. Each
 * block keeps its frame in FRAME_SIZE bytes of shared memory, coded or not.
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

/* The sum over the threads before this one. Each call of a kernel has its own `round`. */
PORTABLE uint32_t sum_before(uint32_t mine, int round)
{
	__shared__ uint32_t warps[RANK_ROUNDS][WARP];
	uint32_t lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, sum = mine;

	for (uint32_t step = 1; step < WARP; step *= 2) {
		uint32_t below = __shfl_up_sync(ALL_LANES, sum, step);

		sum += lane >= step ? below : 0;
	}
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
	for (uint32_t i = frame->first_move; i < frame->end_move; i++) {
		const struct gpu_move move = delivery.moves[i];

		for (uint32_t cell = threadIdx.x; cell < move_cells(&move); cell += KERNEL_THREADS)
			move_cell(&move, cell, shared_frame(), (uint8_t *)move.to);
	}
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
