/* The base of a delta that is being written, and the frames that store only changes to it. */
#pragma once

#include "format/pack/extents.h"
#include "write/recall.h"
#include "write/state.h"

struct base {
	char *path, *own_path; /* real ones: its own, and the delta's */
	char *reference;
	/* Once base_prepare() has run. */
	struct catalog *catalog;
	struct extents extents;
	bool *is_new;		     /* for each frame: it holds something that the base lacks */
	uint64_t stacked;	     /* how many of the first frames lie as the base's do */
	const struct recall *recall; /* of those frames, if the writer has one */
	uint64_t tensor_bytes;
	_Atomic uint64_t changed;
};

void base_free(struct base *base);

/*
 * Once the pieces have their places: opens the writer's base, if it has one, finds them there, and
 * fills in the header. May drop the base, so that the pack stands alone.
 */
int base_prepare(struct ckptfs_writer *writer, struct ckptfs_error *err);

/* Fills the frames of a batch, as far as they need it, with what the base has for it. */
int base_read(const struct base *base, struct engine *engine, const struct span *span,
	      struct ckptfs_error *err);

/* encoder_encode() for frame `number` of a delta. `before` is from base_read(). */
int base_encode(struct base *base, struct encoder *encoder, uint64_t number, const uint8_t *before,
		const struct draft *draft, struct stored_frame *out);
