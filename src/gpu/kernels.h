/*
 * What the kernels are given, and how they move one cell. The host and the kernels both compile
 * this file. A block of threads takes one frame, and has a thread for each of its runs.
 */
#pragma once

#include "base/floats.h"
#include "codec/changes.h"

#define KERNEL_THREADS (FRAME_SIZE / RANK_RUN)
/* A launch costs about as much as a dozen frames on the link, so one takes a whole block. */
#define KERNEL_FRAMES 64
#define KERNEL_MOVES 86
#define KERNEL_SOURCES 64
#define MOVE_DIMS 3
#define KERNEL_SLICES 8U /* the most warps that share a frame of changes */
/* Each block of a kernel has this much shared memory: for a frame, and then for its changes. */
#define KERNEL_SHARED (FRAME_SIZE + CHANGES_MAX)

/* The dtypes between which a move can cast. */
enum move_type { MOVE_OTHER, MOVE_F32, MOVE_F16, MOVE_BF16 };

/* A box of a frame's cells, outermost dimension first. Every cell is aligned to its size. */
struct gpu_move {
	uint64_t to, to_strides[MOVE_DIMS];
	uint16_t from, from_strides[MOVE_DIMS];
	uint16_t lasts[MOVE_DIMS];     /* the counts, less one */
	uint8_t from_size, to_size;    /* 1 to 16 bytes */
	uint8_t stored, shown, wanted; /* enum move_type; see struct conversion */
};

struct gpu_frame {
	uint64_t data;	       /* in pinned memory */
	uint64_t changes;      /* likewise, and sound */
	uint32_t skip, length; /* the bytes to fetch; a raw frame is zero after them */
	uint32_t changes_length;
	uint8_t first_move, end_move;
	bool coded; /* and sound */
};

/*
 * The argument of the kernel `deliver`. The kernel `update` takes the address of any number of them
 * in pinned memory. Its frames have only changes, which it adds to what the destinations hold.
 */
struct gpu_delivery {
	struct gpu_frame frames[KERNEL_FRAMES];
	struct gpu_move moves[KERNEL_MOVES];
};

struct gpu_source {
	uint64_t from;	 /* `size` bytes on the device */
	uint64_t to;	 /* pinned or on it: gets the coded frame, or else the bytes as they are */
	uint64_t length; /* pinned: a uint32_t that gets what rank_encode() would return */
	uint32_t size;
	struct rank_format format;
};

/* The argument of the kernel `encode`. */
struct gpu_encoding {
	struct gpu_source frames[KERNEL_SOURCES];
};

/* Rows of device memory. The kernel `fingerprint` takes the address of a pinned array of these. */
struct gpu_region {
	uint64_t address, pitch;
	uint32_t rows, cells; /* `cells` in each row */
	uint32_t cell_size;   /* 1 to 16 bytes, to which the rows are aligned */
	uint64_t sum;	      /* the result */
};

struct __attribute__((may_alias, aligned(16))) word128 {
	uint64_t low, high;
};

PORTABLE uint32_t move_cast(uint32_t value, uint32_t from, uint32_t to)
{
	if (from == to)
		return value;
	value = from == MOVE_BF16 ? value << 16 : from == MOVE_F16 ? widen_f16(value) : value;
	return to == MOVE_BF16 ? round_bf16(value) : to == MOVE_F16 ? round_f16(value) : value;
}

PORTABLE uint32_t move_cells(const struct gpu_move *move)
{
	return (move->lasts[0] + 1U) * (move->lasts[1] + 1U) * (move->lasts[2] + 1U);
}

/* Advances `*to` from where the move's first cell goes. Returns the cell's place in the frame. */
PORTABLE const uint8_t *move_find(const struct gpu_move *move, uint32_t cell, const uint8_t *frame,
				  uint8_t **to)
{
	const uint8_t *from = frame + move->from;

	/* Most moves are one row, and dividing is most of the work. */
	if (!(move->lasts[0] | move->lasts[1])) {
		*to += cell * move->to_strides[2];
		return from + (size_t)cell * move->from_strides[2];
	}
	PORTABLE_UNROLL
	for (int d = MOVE_DIMS - 1; d >= 0; d--) {
		uint32_t index = d ? cell % (move->lasts[d] + 1U) : cell;

		cell /= move->lasts[d] + 1U;
		from += (size_t)index * move->from_strides[d];
		*to += index * move->to_strides[d];
	}
	return from;
}

PORTABLE void move_cell(const struct gpu_move *move, uint32_t cell, const uint8_t *frame,
			uint8_t *to)
{
	const uint8_t *from = move_find(move, cell, frame, &to);
	uint32_t value;

	if (move->from_size == 16) {
		*(struct word128 *)to = *(const struct word128 *)from;
	} else if (move->from_size == 8) {
		*(word64 *)to = *(const word64 *)from;
	} else if (move->from_size == 1) {
		*to = *from;
	} else {
		value = move->from_size == 2 ? *(const word16 *)from : *(const word32 *)from;
		value = move_cast(move_cast(value, move->stored, move->shown), move->shown,
				  move->wanted);
		if (move->to_size == 2)
			*(word16 *)to = (uint16_t)value;
		else
			*(word32 *)to = value;
	}
}

/* Applies one of `slices` equal parts of a word of marks. `place` is that of the whole word. */
PORTABLE void apply_slice(const uint8_t *changes, const struct changes_layout *layout,
			  uint32_t word, struct changes_place place, uint32_t slice,
			  uint32_t slices, uint8_t *frame)
{
	const uint32_t bits = 32 / slices, marks = changes_marks(changes, word);

	changes_skip(changes, layout, &place, count_ones(marks & ((1U << slice * bits) - 1)));
	changes_apply_word(changes, layout, word,
			   marks & 0xffffffffU >> (32 - bits) << slice * bits, &place,
			   ((const struct changes_head *)changes)->width, frame);
}

/* A cell of any size, and zeros after it. */
PORTABLE struct word128 cell_at(const uint8_t *at, uint32_t size)
{
	struct word128 cell = { 0, 0 };

	if (size == 16)
		return *(const struct word128 *)at;
	cell.low = size == 8 ? *(const word64 *)at :
		   size == 4 ? *(const word32 *)at :
		   size == 2 ? *(const word16 *)at :
			       *at;
	return cell;
}

PORTABLE uint64_t long_sum(uint64_t a, uint64_t b, uint32_t width)
{
	return (uint64_t)changes_sum((uint32_t)(a >> 32), (uint32_t)(b >> 32), width) << 32 |
	       changes_sum((uint32_t)a, (uint32_t)b, width);
}

/* For a frame of differences between values of `width` bytes, of which no cell is smaller. */
PORTABLE void move_add(const struct gpu_move *move, uint32_t cell, const uint8_t *frame,
		       uint8_t *to, uint32_t width)
{
	const uint32_t size = move->from_size;
	struct word128 term = cell_at(move_find(move, cell, frame, &to), size), sum;

	if (!(term.low | term.high))
		return;
	sum = cell_at(to, size);
	sum.low = long_sum(sum.low, term.low, width);
	sum.high = long_sum(sum.high, term.high, width);
	if (size == 16)
		*(struct word128 *)to = sum;
	else if (size == 8)
		*(word64 *)to = sum.low;
	else if (size == 4)
		*(word32 *)to = (uint32_t)sum.low;
	else if (size == 2)
		*(word16 *)to = (uint16_t)sum.low;
	else
		*to = (uint8_t)sum.low;
}

/* One to one, and each bit given changes about half of the result's. */
PORTABLE uint64_t region_mix(uint64_t bits)
{
	bits = (bits ^ bits >> 32) * 0xbf58476d1ce4e5b9U;
	bits = (bits ^ bits >> 29) * 0x94d049bb133111ebU;
	return bits ^ bits >> 32;
}

/* A cell's term of the region's sum. `bytes` is where its address leads. */
PORTABLE uint64_t region_term(const struct gpu_region *region, const uint8_t *bytes, uint32_t cell)
{
	uint32_t row = region->rows > 1 ? cell / region->cells : 0;
	uint64_t at =
		row * region->pitch + (uint64_t)(cell - row * region->cells) * region->cell_size;
	struct word128 value = cell_at(bytes + at, region->cell_size);

	at = (region->address + at) * 0x9e3779b97f4a7c15U;
	return region_mix(region_mix(value.low + at) + value.high);
}
