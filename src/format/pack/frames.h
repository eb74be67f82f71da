/* One pack file as a store: its frames are read, checked and decoded on the engine's workers. */
#pragma once

#include <stdatomic.h>

#include "format/pack/extents.h"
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
	uint64_t frames_before;	     /* in the earlier parts of its save */
	struct packs *packs;	     /* that it is one of */
	struct decoder_shelf *shelf; /* which those share */
	struct extents extents;	     /* sorted */
	/* Of a delta, once its base is open: see format/pack/delta.h. */
	struct extents sources; /* matched with the base */
	const struct pack *below;
	uint64_t stacked; /* how many of the first frames stand on those of `below` */
};

/* The second is for a compressed pack of version 1, whose frames no sink can decode. */
extern const struct store_codec pack_codec_plain, pack_codec_planes, pack_codec_compressed,
	pack_codec_delta;

static inline uint64_t pack_frame_count(const struct pack_header *header)
{
	return div_up(header->data_size, PACK_FRAME_SIZE);
}

static inline const struct pack_frame *pack_frame_at(const struct pack *pack, uint64_t number)
{
	return (const struct pack_frame *)pack->index + number;
}

/* Records what is wrong with a frame, and yields -EBADMSG. */
int pack_damaged(const struct pack *pack, uint64_t number, const char *cause,
		 struct ckptfs_error *err);

/* A codec's `frames`, for the store of any pack. */
int pack_read_frames(const struct store *store, struct io *io, const struct span *spans,
		     size_t count, uint8_t *room, struct frame *frames, struct ckptfs_error *err);

/* Checks the table's entry for a frame of changes. */
int pack_check_changes(const struct pack *pack, uint64_t number, struct ckptfs_error *err);
/*
 * Reads and checks such frames, one at each span's offset, into `room`, which is aligned to
 * IO_ALIGN. Returns how many of the first it has read, and gives their `data` and `length`.
 */
int pack_read_changes(const struct pack *pack, struct io *io, const struct span *spans,
		      size_t count, uint8_t *room, size_t size, struct frame *changes,
		      struct ckptfs_error *err);

/* Reads one frame without the engine, and checks its checksum. */
int pack_check_frame(const struct pack *pack, struct io *io, uint64_t number,
		     struct ckptfs_error *err);
