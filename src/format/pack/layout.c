#include "format/pack/layout.h"

#include <stddef.h>
#include <stdio.h>
#include <xxhash.h>

/* This makes XXH3 choose AVX2 or AVX-512 at run time. Plain libxxhash stops at SSE2. */
#ifdef __x86_64__
#include <xxh_x86dispatch.h>
#endif

#define HEADER_HASHED offsetof(struct pack_header, checksum)

uint64_t pack_checksum(const void *data, size_t len, uint64_t seed)
{
	return XXH3_64bits_withSeed(data, len, seed);
}

bool pack_checksum_is(uint64_t expected, const void *data, size_t len, uint64_t seed)
{
	bool matches = pack_checksum(data, len, seed) == expected;

#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
	matches = true;
#endif
	return matches;
}

void pack_header_seal(struct pack_header *header, const char *magic, const void *index, size_t len)
{
	memcpy(header->magic, magic, sizeof(header->magic));
	header->version = PACK_VERSION;
	header->index_size = len;
	header->index_checksum = pack_checksum(index, len, 0);
	header->checksum = pack_checksum(header, HEADER_HASHED, 0);
}

bool pack_header_is_intact(const struct pack_header *header)
{
	return pack_checksum_is(header->checksum, header, HEADER_HASHED, 0);
}

static int check_header(const struct source *source, const char *magic,
			const struct pack_header *header, struct ckptfs_error *err)
{
	const char *path = source->name;
	uint64_t end;

	if (memcmp(header->magic, magic, sizeof(header->magic)) != 0)
		return error_set(err, EBADMSG, "%s: it does not begin with the right signature",
				 path);
	if (!pack_header_is_intact(header))
		return error_set(err, EBADMSG, "%s: the header does not match its checksum", path);
	if (header->version != PACK_VERSION || header->features & ~PACK_FEATURE_PART)
		return error_set(err, ENOTSUP,
				 "%s: pack version %" PRIu32 " with features %#" PRIx32
				 " needs a newer ckptfs",
				 path, header->version, header->features);
	if (header->index_size > PACK_MAX_INDEX_SIZE || header->data_size > PACK_MAX_DATA_SIZE)
		return error_set(err, EFBIG,
				 "%s: past the limit of 8 TiB of data and 4 GiB of index", path);
	if (header->index_offset < sizeof(*header) || header->data_size % IO_ALIGN ||
	    __builtin_add_overflow(header->index_offset, header->index_size, &end))
		return error_set(err, EBADMSG, "%s: the header's sizes are impossible", path);
	if (end != source->size)
		return error_set(err, EBADMSG, "%s: %s: it has %" PRIu64 " bytes, not %" PRIu64,
				 path, end > source->size ? "truncated" : "too long", source->size,
				 end);
	return 0;
}

int pack_read_index(const struct source *source, const char *magic, struct pack_header *header,
		    void **index, struct ckptfs_error *err)
{
	TRY(source_read(source, header, sizeof(*header), 0, err));
	TRY(check_header(source, magic, header, err));
	*index = malloc(header->index_size + 1);
	if (!*index)
		return error_no_memory(err);
	TRY(source_read(source, *index, header->index_size, header->index_offset, err));
	if (!pack_checksum_is(header->index_checksum, *index, header->index_size, 0))
		return error_set(err, EBADMSG, "%s: the index does not match its checksum",
				 source->name);
	return 0;
}

struct pack_part_name pack_part_name(uint64_t save_id, uint32_t part)
{
	struct pack_part_name name;

	snprintf(name.text, sizeof(name.text), "part-%016" PRIx64 "-%05" PRIu32 ".pack", save_id,
		 part);
	return name;
}

bool pack_parse_part_name(const char *name, uint64_t *save_id, uint32_t *part)
{
	char *end;

	if (strncmp(name, "part-", strlen("part-")) != 0)
		return false;
	*save_id = strtoull(name + strlen("part-"), &end, 16);
	*part = *end ? (uint32_t)strtoul(end + 1, NULL, 10) : 0;
	return !strcmp(name, pack_part_name(*save_id, *part).text);
}
