/* Carries out a copy between two places in host memory, converting on the way. */
#pragma once

#include "codec/rank.h"
#include "plan/copy.h"

/* Reorders and uses up the copy. */
void host_copy(struct copy *copy);

/* Keeps the frame last decoded for its other copies. Begin with a `frame` of NULL. */
struct host_frame {
	const struct frame *frame;
	_Alignas(64) uint8_t data[FRAME_SIZE];
};

/* The same for a copy whose `from` is an offset in a frame. */
void host_decode(struct host_frame *decoded, const struct frame *frame, struct copy *copy);
/* Whether a codec can work on the destination itself: it takes all of a frame, and is aligned. */
bool host_is_whole_frame(const struct copy *copy);
