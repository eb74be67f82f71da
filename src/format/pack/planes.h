/*
 * The pack's codec for what is no ordinary weight, and the only one of version 1. Each word of a
 * frame is rotated left by one bit, which puts the exponent of a BF16 or F32 in a byte of its own,
 * and the words are split into one plane per byte. The planes that shrink are entropy-coded with
 * zstd; the noise of the mantissas is left as it is.
 */
#pragma once

#include "format/pack/stored.h"

/* Working memory for one thread at a time. */
struct planes;

/* NULL when out of memory. */
struct planes *planes_new(void);
void planes_free(struct planes *planes);
DEFINE_CLEANUP(struct planes, planes_free)

/*
 * `size` is a multiple of IO_ALIGN, at most PACK_FRAME_SIZE; `width` is 1, 2 or 4 bytes. Points
 * `*stored` at the frame to store, which is `data` itself unless that shrinks, and returns its
 * length or -ENOMEM.
 */
int planes_encode(struct planes *planes, const uint8_t *data, size_t size, unsigned width,
		  const uint8_t **stored);
/* 0, -EBADMSG or -ENOMEM. */
int planes_decode(struct planes *planes, const uint8_t *stored, size_t len, uint8_t *data,
		  size_t size);
