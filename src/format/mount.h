/*
 * How a checkpoint travels from a mount to the library: as one unlisted file, so that the catalog
 * and the bytes always belong to one generation, and many small tensors take one request. The file
 * is a header, an index and a body. Its layout is private to a release.
 *
 * The index is the name of the format, the compact entries of format/entries.h, and the string that
 * nestings_put() makes. Offsets count from the body's start. Each chunk is followed by the number
 * of its origin, and the first use of a number by that string.
 */
#pragma once

#include <ckptfs/ioctl.h>

#include "base/util.h"

#define MOUNT_DATA_NAME ".data"
#define MOUNT_DATA_VERSION 4

struct mount_header {
	uint64_t version, generation;
	uint64_t body;	 /* where it begins */
	uint64_t is_far; /* the daemon reads from a server, so it takes many readers to keep busy */
};
