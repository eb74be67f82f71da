/* One pack file as a store: its frames are read, checked and decoded on the engine's workers. */
#pragma once

#include <stdatomic.h>

#include "format/pack/planes.h"

/* Decoders between uses. It has no lock, which a fork could leave held. Zero is an empty shelf. */
struct decoder_shelf {
	_Atomic(struct planes *) places[64];
};

void decoder_shelf_free(struct decoder_shelf *shelf);

struct pack {
	struct store store; /* its `state` is this pack */
	struct pack_header header;
	void *index; /* begins with the table of frames, whose entries are checked when used */
	uint64_t frames_before; /* in the earlier parts of its save */
	struct decoder_shelf *shelf;
};

/* The second is for a compressed pack of version 1, whose frames no sink can decode. */
extern const struct store_codec pack_codec_plain, pack_codec_planes, pack_codec_compressed;

static inline uint64_t pack_frame_count(const struct pack_header *header)
{
	return div_up(header->data_size, PACK_FRAME_SIZE);
}

/* Reads one frame without the engine, and checks its checksum. */
int pack_check_frame(const struct pack *pack, struct io *io, uint64_t number,
		     struct ckptfs_error *err);
