/*
 * What the kernels are given, and how they move one cell. The host and the kernels both compile
 * this file. A block of threads takes one frame, and has a thread for each of its runs.
 */
#pragma once

#include "base/floats.h"
#include "codec/frame.h"

#define KERNEL_THREADS (FRAME_SIZE / RANK_RUN)
/* These keep a launch's arguments within 4 KiB. */
#define KERNEL_FRAMES 32
#define KERNEL_MOVES 58
#define KERNEL_SOURCES 64
#define MOVE_DIMS 3

/* The dtypes between which a move can cast. */
enum move_type { MOVE_OTHER, MOVE_F32, MOVE_F16, MOVE_BF16 };

/* A box of a frame's cells, with the outermost dimension first. Every cell is aligned to its size.
 */
struct gpu_move {
	uint64_t to, to_strides[MOVE_DIMS];
	uint16_t from, from_strides[MOVE_DIMS];
	uint16_t lasts[MOVE_DIMS];     /* the counts, less one */
	uint8_t from_size, to_size;    /* 1 to 16 bytes */
	uint8_t stored, shown, wanted; /* enum move_type; see struct conversion */
};

struct gpu_frame {
	uint64_t data;	       /* in pinned memory */
	uint32_t skip, length; /* the bytes to fetch; a raw frame is zero after them */
	uint16_t first_move, end_move;
	bool coded; /* and sound */
};

/* The argument of the kernel `deliver`. */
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

/* `to` is where the move's first cell goes. */
PORTABLE void move_cell(const struct gpu_move *move, uint32_t cell, const uint8_t *frame,
			uint8_t *to)
{
	const uint8_t *from = frame + move->from;
	uint32_t value;

	PORTABLE_UNROLL
	for (int d = MOVE_DIMS - 1; d >= 0; d--) {
		uint32_t index = d ? cell % (move->lasts[d] + 1U) : cell;

		cell /= move->lasts[d] + 1U;
		from += (size_t)index * move->from_strides[d];
		to += index * move->to_strides[d];
	}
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
