/* A range of a file or a store, and the memory that it is read into. */
#pragma once

#include "base/util.h"

#define IO_ALIGN ((uint64_t)4096) /* what O_DIRECT needs of offsets, lengths and buffers */

struct span {
	uint64_t offset, length;
	uint8_t *data;
};

/* Given a file's first bytes, the range that its parser will need next; it may be empty. */
typedef struct span next_range_fn(const uint8_t *head, size_t len, uint64_t file_size);
