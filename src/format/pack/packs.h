/* The packs that a catalog was read from: one file, or the parts of a save. */
#pragma once

#include "format/pack/frames.h"
#include "format/reader.h"

/* The state of a pack's catalog. */
struct packs {
	ARRAY(struct pack *) all; /* by part */
	uint64_t frame_count;
	struct decoder_shelf shelf;
	const struct catalog *catalog;
	/* Names the whole content: the checksum of its trailer, or of its parts' checksums. */
	uint64_t id;
	/* Of a delta. */
	char *reference;
	struct string_list further; /* the references of its bases in turn, when it was written */
	uint64_t base_id;	    /* 0 if the base was no pack */
	uint64_t changed, tensor_bytes; /* as its writer counted them */
	checkpoint_opener *open;
	pthread_mutex_t lock;		/* over opening the base */
	_Atomic(struct catalog *) base; /* published last */
	/* Of a base: the delta that opened it, and the deltas above it. */
	const struct packs *above;
	unsigned depth, unstacked;
};

/* NULL unless it was read from packs. */
struct packs *packs_of(const struct catalog *catalog);

/* Adds one for the caller to fill in. NULL when out of memory. */
struct pack *packs_add(struct catalog *catalog);
