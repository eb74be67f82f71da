/* Chooses how each frame of a compressed pack is stored, by its bytes alone. */
#pragma once

#include "codec/rank.h"
#include "format/pack/planes.h"

/* Working memory for one thread. Zero is a new one. */
struct encoder {
	uint8_t *ranks;
	uint8_t *changes; /* for write/base.h: a frame of them, and then one of values */
	struct planes *planes;
};

void encoder_free(struct encoder *encoder);

struct draft {
	uint8_t *data; /* `size` bytes, which are zero after the first `used` */
	uint32_t size, used;
	enum ckptfs_dtype dtype;
	/* What a GPU or a snapshot got from rank_encode(). Unless that is 0, `data` is coded. */
	const uint32_t *ranked;
};

struct stored_frame {
	const uint8_t *data; /* the draft's, or the encoder's until its next use */
	uint32_t length;
	enum pack_codec codec;
};

/* 0 or -ENOMEM. */
int encoder_encode(struct encoder *encoder, const struct draft *draft, struct stored_frame *out);
