/* The code of codec/changes.h on the processor. Every buffer is aligned to FRAME_ALIGN. */
#pragma once

#include "base/dtype.h"
#include "codec/changes.h"

/* The width of the values whose differences are stored for a dtype. */
uint32_t changes_width_of(enum ckptfs_dtype dtype);

/*
 * Codes what turns `size` bytes of `before` into those of `after`, and leaves the head's checksum
 * 0. `size` is a multiple of FRAME_GRAIN, and `changes` has room for CHANGES_MAX. Returns the
 * length, or 0 if that is too little. Either way, `*count` gets the number of values that differ.
 */
uint32_t changes_encode(uint32_t width, const uint8_t *before, const uint8_t *after, uint32_t size,
			uint8_t *changes, uint32_t *count);

/*
 * Whether any `length` bytes are a frame of changes. If so, neither a processor nor a GPU reads
 * beyond them, or writes beyond FRAME_SIZE bytes of values.
 */
bool changes_are_sound(const uint8_t *changes, uint32_t length);

/* Applies `length` bytes of sound frames, which follow one another, to FRAME_SIZE bytes. */
void changes_apply(const uint8_t *changes, uint32_t length, uint8_t *values);
