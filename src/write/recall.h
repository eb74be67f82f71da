/*
 * The frames of the pack that was written last, as its snapshot had them. The next delta compares
 * with these instead of reading its base, and puts its own in their place as it goes.
 */
#pragma once

#include "format/pack/stored.h"
#include "write/encoder.h"

struct recall {
	uint64_t checksum; /* of that pack's trailer */
	uint64_t limit;
	_Atomic uint64_t bytes;
	size_t count;
	struct frame *frames; /* without `data` where there was no room */
};

/* Makes `*recall`, which may be NULL, one of `count` frames. It keeps those that it has. */
int recall_resize(struct recall **recall, size_t count, uint64_t limit, struct ckptfs_error *err);
void recall_free(struct recall *recall);

/* One thread at a time may use each frame. */
void recall_keep(struct recall *recall, size_t number, const struct draft *draft);
