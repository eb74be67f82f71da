#include "format/pack/stored.h"

#include <stddef.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/memory.h"
#include "store/io.h"
#include "store/path.h"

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

static uint32_t newest_version(const char *magic)
{
	return strcmp(magic, PACK_MAGIC) != 0 ? PACK_COMMIT_VERSION : PACK_VERSION;
}

void pack_header_seal(struct pack_header *header, const char *magic, const void *index, size_t len)
{
	memcpy(header->magic, magic, sizeof(header->magic));
	header->version = newest_version(magic);
	header->index_size = len;
	header->index_checksum = pack_checksum(index, len, 0);
	header->checksum = pack_checksum(header, HEADER_HASHED, 0);
}

struct pack_header pack_header_front(const struct pack_header *header)
{
	struct pack_header front = *header;

	memcpy(front.magic, PACK_MAGIC, sizeof(front.magic));
	front.index_offset = front.index_checksum = 0;
	front.checksum = pack_checksum(&front, HEADER_HASHED, 0);
	return front;
}

bool pack_header_is_intact(const struct pack_header *header)
{
	return pack_checksum_is(header->checksum, header, HEADER_HASHED, 0);
}

static int check_header(const struct source *source, const char *magic,
			const struct pack_header *header, struct ckptfs_error *err)
{
	const char *path = source->name;

	if (memcmp(header->magic, magic, sizeof(header->magic)) != 0)
		return error_set(err, EBADMSG, "%s: it does not begin with the right signature",
				 path);
	if (!pack_header_is_intact(header))
		return error_set(err, EBADMSG, "%s: the header does not match its checksum", path);
	if (!header->version || header->version > newest_version(magic) ||
	    header->features & ~PACK_FEATURES)
		return error_set(err, ENOTSUP,
				 "%s: pack version %" PRIu32 " with features %#" PRIx32
				 " needs a newer ckptfs",
				 path, header->version, header->features);
	if (header->index_size > PACK_MAX_INDEX_SIZE || header->data_size > PACK_MAX_DATA_SIZE)
		return error_set(err, EFBIG,
				 "%s: past the limit of 8 TiB of data and 4 GiB of index", path);
	if (header->data_size % IO_ALIGN ||
	    (header->version == 1 &&
	     (header->features & PACK_FEATURE_DELTA || header->index_offset < sizeof(*header) ||
	      header->index_offset > INT64_MAX)))
		return error_set(err, EBADMSG, "%s: the header's sizes are impossible", path);
	return 0;
}

static int check_end(const struct source *source, uint64_t end, struct ckptfs_error *err)
{
	if (end != source->size)
		return error_set(err, EBADMSG, "%s: %s: it has %" PRIu64 " bytes, not %" PRIu64,
				 source->name, end > source->size ? "truncated" : "too long",
				 source->size, end);
	return 0;
}

static int lacks_trailer(const struct source *source, struct ckptfs_error *err)
{
	return error_set(err, EBADMSG,
			 "%s: truncated, or damaged at its end: it does not end with its trailer",
			 source->name);
}

/* Replaces the header with the trailer, once that is found to complete it. */
static int take_trailer(const struct source *source, const void *stored, struct pack_header *header,
			struct ckptfs_error *err)
{
	struct pack_header trailer, front;

	memcpy(&trailer, stored, sizeof(trailer));
	front = pack_header_front(&trailer);
	if (!pack_header_is_intact(&trailer) || memcmp(&front, header, HEADER_HASHED) != 0 ||
	    trailer.index_offset > INT64_MAX)
		return lacks_trailer(source, err);
	*header = trailer;
	return check_end(source, trailer.index_offset + trailer.index_size + sizeof(trailer), err);
}

/* The header tells how long the end is, so one further read fetches all of it. */
int pack_read_index(const struct source *source, const char *magic, struct pack_header *header,
		    void **index, struct ckptfs_error *err)
{
	uint64_t tail;

	TRY(source_read(source, header, sizeof(*header), 0, err));
	TRY(check_header(source, magic, header, err));
	tail = header->index_size + (header->version > 1 ? sizeof(*header) : 0);
	if (header->version == 1)
		TRY(check_end(source, header->index_offset + tail, err));
	else if (source->size < sizeof(*header) + tail)
		return lacks_trailer(source, err);
	/* A large index takes longer to fault in than to read, unless its pages are huge. */
	*index = tail < MIB ? malloc(tail + 1) : alloc_for_io(round_up(tail, 2 * MIB));
	if (!*index)
		return error_no_memory(err);
	TRY(source_read(source, *index, tail, source->size - tail, err));
	if (header->version > 1)
		TRY(take_trailer(source, (char *)*index + header->index_size, header, err));
	if (!pack_checksum_is(header->index_checksum, *index, header->index_size, 0))
		return error_set(err, EBADMSG, "%s: the index does not match its checksum",
				 source->name);
	return 0;
}

int pack_parse_commit(const struct source *source, uint64_t *save_id, uint64_t **checksums,
		      size_t *parts, struct ckptfs_error *err)
{
	AUTO_FREE void *index = NULL;
	struct pack_header header;

	TRY(pack_read_index(source, PACK_COMMIT_MAGIC, &header, &index, err));
	if (!header.part || header.part > PACK_MAX_PARTS ||
	    header.part > header.index_size / sizeof(**checksums))
		return error_set(err, EBADMSG, "%s: its count of parts is impossible",
				 source->name);
	*save_id = header.save_id;
	*parts = header.part;
	*checksums = TAKE(index);
	return 0;
}

int pack_peek_commit(const char *folder, uint64_t *save_id, size_t *parts, struct ckptfs_error *err)
{
	AUTO_FREE char *absolute = NULL, *path = NULL;
	AUTO_FREE uint64_t *checksums = NULL;
	CLEANUP(io_free) struct io io = { 0 };
	struct source source;
	struct file file;

	TRY(path_absolute(folder, &absolute, err));
	path = path_join(absolute, PACK_COMMIT_NAME);
	TRY(path ? file_find(&file, path, &io, err) : error_no_memory(err));
	source = source_of_file(&file, &io);
	return pack_parse_commit(&source, save_id, &checksums, parts, err);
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
