/* The bytes of a pack, as docs/pack-format.md specifies them, for the reader and the writer. */
#pragma once

#include "codec/frame.h"
#include "store/source.h"
#include "store/span.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "these structs are the stored form");

#define PACK_MAGIC "\211CKPACK\n"
#define PACK_COMMIT_MAGIC "\211CKCOMT\n"
#define PACK_VERSION 2
#define PACK_COMMIT_VERSION 1
#define PACK_FEATURE_PART 1U	   /* one of a save's packs, which is no checkpoint alone */
#define PACK_FEATURE_SUBFOLDERS 2U /* an asset's name has a slash */
#define PACK_FEATURE_DELTA 4U	   /* it stands on a base */
#define PACK_FEATURES (PACK_FEATURE_PART | PACK_FEATURE_SUBFOLDERS | PACK_FEATURE_DELTA)
#define PACK_COMMIT_NAME "pack.commit"

#define PACK_FRAME_SIZE ((uint64_t)FRAME_SIZE)
#define PACK_MAX_INDEX_SIZE (4 * GIB)
#define PACK_MAX_DATA_SIZE (8192 * GIB)
#define PACK_MAX_PARTS (1U << 20)
#define PACK_MAX_REFERENCE (IO_ALIGN - sizeof(struct pack_header))

/*
 * Begins a pack or a commit file. From version 2 on, the one at the front lacks the index's offset
 * and checksum, and a whole one follows the index as the trailer.
 */
struct pack_header {
	char magic[8];
	uint32_t version, features;
	uint64_t save_id;
	uint32_t part;
	uint32_t reference_size; /* of the path to a delta's base, which follows the header */
	uint64_t data_size;	 /* of the address space that the frames decode to */
	uint64_t index_offset, index_size, index_checksum;
	uint64_t base_id, reference_checksum;
	uint64_t spare[5];
	uint64_t checksum;
};

enum pack_codec { PACK_RAW, PACK_PLANES, PACK_RANKS, PACK_CHANGES, PACK_CODEC_COUNT };

/* Version 1 names no codec: a frame that is stored in fewer bytes than it holds has planes. */
struct pack_frame {
	uint64_t checksum;
	uint64_t offset : 44, codec : 4, last : 16; /* `last` is the stored length less one */
};

_Static_assert(sizeof(struct pack_header) == 128 && sizeof(struct pack_frame) == 16, "on disk");

static inline uint64_t pack_frame_length(const struct pack_frame *frame)
{
	return (uint64_t)frame->last + 1;
}

uint64_t pack_checksum(const void *data, size_t len, uint64_t seed);
/* Always true in a build for fuzzing, so that inputs reach the parsers. */
bool pack_checksum_is(uint64_t expected, const void *data, size_t len, uint64_t seed);

/* Fills in the magic, the version, and the size and checksums of `index` and the header. */
void pack_header_seal(struct pack_header *header, const char *magic, const void *index, size_t len);
/* What a pack begins with, given its header's version, features, part and sizes. */
struct pack_header pack_header_front(const struct pack_header *header);
bool pack_header_is_intact(const struct pack_header *header);
/* Reads and checks a file's whole header and index. The caller frees `*index`, after a failure too.
 */
int pack_read_index(const struct source *source, const char *magic, struct pack_header *header,
		    void **index, struct ckptfs_error *err);

/* Reads a commit file. The caller frees `*checksums`, one for each part. */
int pack_parse_commit(const struct source *source, uint64_t *save_id, uint64_t **checksums,
		      size_t *parts, struct ckptfs_error *err);
/* The same for that of a folder. -ENOENT if it has none. */
int pack_peek_commit(const char *folder, uint64_t *save_id, size_t *parts,
		     struct ckptfs_error *err);

/* Use as pack_part_name(id, part).text. */
struct pack_part_name {
	char text[40];
} pack_part_name(uint64_t save_id, uint32_t part);
/* False if the name is not a part's. */
bool pack_parse_part_name(const char *name, uint64_t *save_id, uint32_t *part);
