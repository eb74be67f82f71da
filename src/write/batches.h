/*
 * Writes a pack's frames in batches of one slot. A worker takes a batch all the way: it fills,
 * compresses, checksums and writes it, so some batches are being written while others are read.
 */
#pragma once

#include "write/state.h"

/*
 * Fills, encodes and writes every frame, in order if the output needs that.
 * Gives their table and the aligned offset after them.
 */
int writer_write_frames(struct ckptfs_writer *writer, struct pack_frame *frames, uint64_t *end,
			struct progress *progress, struct ckptfs_error *err);
