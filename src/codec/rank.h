/* The rank code of codec/frame.h on the processor. Every buffer is aligned to FRAME_ALIGN. */
#pragma once

#include "base/dtype.h"
#include "codec/changes.h"

/* FRAME_SIZE bytes of a store: a sound coded frame, or its first `length` bytes before zeros. */
struct frame {
	const uint8_t *data;
	uint32_t length;
	bool coded;
	/* In a delta: sound frames of changes of one width, to be added to that. */
	uint32_t changes_length;
	const uint8_t *changes;
};

static inline uint32_t frame_changes_width(const struct frame *frame)
{
	return ((const struct changes_head *)frame->changes)->width;
}

struct rank_format rank_format_of(enum ckptfs_dtype dtype);

/*
 * Codes `size` bytes, a multiple of FRAME_GRAIN up to FRAME_SIZE, into `frame`, which has room for
 * FRAME_SIZE. Returns the frame's length, or 0 if coding is not worthwhile.
 */
uint32_t rank_encode(struct rank_format format, const uint8_t *data, uint32_t size, uint8_t *frame);

/*
 * Whether any `length` bytes are a frame of at most `size`. If so, no decoder on a processor or a
 * GPU reads beyond the one or writes beyond the other. The decoders check nothing themselves.
 */
bool rank_is_sound(const uint8_t *frame, uint32_t length, uint32_t size);

/* Fills `size` bytes from a sound frame, with zeros after its values. */
void rank_decode(const uint8_t *frame, uint8_t *data, uint32_t size);

/* Fills FRAME_SIZE bytes. */
void frame_decode(const struct frame *frame, uint8_t *data);

/* rank_encode() without vector code, run by run as the kernels do it. The bytes are the same. */
uint32_t rank_encode_plainly(struct rank_format format, const uint8_t *data, uint32_t size,
			     uint8_t *frame);
