/*
 * How a checkpoint travels from a mount to the library: as one unlisted file, so that the catalog
 * and the bytes always belong to one generation, and many small tensors take one request. The file
 * is a header, an index and a body. Its layout is private to a release.
 *
 * In the index a number is LEB128, a string is its length and bytes, and a list starts with its
 * length. Offsets count from the body's start.
 *
 *   index    format, list of tensors, list of values, list of assets, and the string that
 *            nestings_put() makes
 *   tensor   name, dtype, shape as a list, offset, list of chunks
 *   chunk    start and size in each dimension, origin
 *   origin   its number among the origins; the first use of a number is followed by the string
 *   value    name, bytes of the text, bytes of the blob
 *   asset    name, bytes
 *   bytes    0 for none; else the size plus 1, and the offset
 *
 * A tensor's chunks follow one another from its offset, each at mount_chunk_offset(), row-major.
 */
#pragma once

#include <ckptfs/ioctl.h>

#include "store/store.h"

#define MOUNT_DATA_NAME ".data"
#define MOUNT_DATA_VERSION 3

struct mount_header {
	uint64_t version, generation;
	uint64_t body;	 /* where it begins */
	uint64_t is_far; /* the daemon reads from a server, so it takes many readers to keep busy */
};

/* A large chunk starts on a page, so that reading it touches none of its predecessor's. */
static inline uint64_t mount_chunk_offset(uint64_t previous_end, uint64_t size)
{
	return size >= 16 * IO_ALIGN ? round_up(previous_end, IO_ALIGN) : previous_end;
}
