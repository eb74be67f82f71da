#include "format/pack/frames.h"

#include "codec/differ.h"
#include "codec/rank.h"
#include "store/io.h"

/* Each takes at most a page more than its size in the scratch buffer. */
#define MAX_GROUP 64
_Static_assert(MAX_GROUP *(PACK_FRAME_SIZE + IO_ALIGN) <= IO_SCRATCH_SIZE, "scratch");
/* From the page cache, only as many as are still in the core's own cache when they are hashed. */
#define CACHED_GROUP 4

/* A buffer that takes the file's pages one after another. */
struct area {
	uint8_t *next;
	uint64_t end; /* in the file, of the coded frame that it took last; else 0 */
};

/* Frames that are fetched in one request. */
struct group {
	const struct pack *pack;
	struct io *io;
	struct planes *planes;
	struct member {
		uint64_t number;
		enum pack_codec codec;
		const uint8_t *stored; /* `data` itself, if the frame is raw */
		uint8_t *data;	       /* NULL if it stays coded */
	} members[MAX_GROUP];
	struct span reads[MAX_GROUP];
	size_t count, read_count;
	uint64_t end; /* of the last frame, in the file */
	struct area scratch;
	/* Only when frames stay coded. */
	struct area room;
	struct frame *frames;
};

static struct planes *take_decoder(struct decoder_shelf *shelf)
{
	for (size_t i = 0; i < COUNT_OF(shelf->places); i++) {
		struct planes *planes =
			shelf->places[i] ? atomic_exchange(&shelf->places[i], NULL) : NULL;

		if (planes)
			return planes;
	}
	return planes_new();
}

static void return_decoder(struct group *group)
{
	struct decoder_shelf *shelf = group->pack->shelf;

	for (size_t i = 0; group->planes && i < COUNT_OF(shelf->places); i++)
		if (!shelf->places[i])
			group->planes = atomic_exchange(&shelf->places[i], group->planes);
	planes_free(group->planes);
}

void decoder_shelf_free(struct decoder_shelf *shelf)
{
	for (size_t i = 0; i < COUNT_OF(shelf->places); i++)
		planes_free(shelf->places[i]);
}

static uint64_t frame_size(const struct pack *pack, uint64_t number)
{
	return MIN(PACK_FRAME_SIZE, pack->header.data_size - number * PACK_FRAME_SIZE);
}

int pack_damaged(const struct pack *pack, uint64_t number, const char *cause,
		 struct ckptfs_error *err)
{
	return error_set(err, EBADMSG, "%s: frame %" PRIu64 " at byte %" PRIu64 " %s",
			 pack->store.file->path, number,
			 (uint64_t)pack_frame_at(pack, number)->offset, cause);
}

static int misplaced(const struct pack *pack, uint64_t number, struct ckptfs_error *err)
{
	return pack_damaged(pack, number, "has an impossible place, length or codec", err);
}

static int check_sum(const struct pack *pack, uint64_t number, const void *stored,
		     struct ckptfs_error *err)
{
	const struct pack_frame *frame = pack_frame_at(pack, number);

	if (!pack_checksum_is(frame->checksum, stored, pack_frame_length(frame), number))
		return pack_damaged(pack, number, "does not match its checksum", err);
	return 0;
}

int pack_check_frame(const struct pack *pack, struct io *io, uint64_t number,
		     struct ckptfs_error *err)
{
	const struct pack_frame *frame = pack_frame_at(pack, number);
	struct source source = source_of_file(pack->store.file, io);
	AUTO_FREE void *stored = malloc(pack_frame_length(frame));

	if (!stored)
		return error_no_memory(err);
	TRY(source_read(&source, stored, pack_frame_length(frame), frame->offset, err));
	return check_sum(pack, number, stored, err);
}

/* Adds a read, and joins it to the one before if both the file and memory allow. */
static void add_read(struct group *group, uint64_t offset, uint64_t length, uint8_t *data)
{
	struct span *last = group->read_count ? &group->reads[group->read_count - 1] : NULL;

	if (last && last->offset + last->length == offset && last->data + last->length == data)
		last->length += length;
	else if (length)
		group->reads[group->read_count++] = (struct span){ offset, length, data };
}

/* Coded frames share pages, so the first page of one may be in the area already. */
static const uint8_t *add_coded(struct group *group, struct area *area, uint64_t offset,
				uint64_t length)
{
	uint64_t begin = MAX(round_down(offset, IO_ALIGN), round_up(area->end, IO_ALIGN));
	uint64_t bytes = round_up(offset + length, IO_ALIGN) - begin;
	uint8_t *to = area->next;

	add_read(group, begin, bytes, to);
	*area = (struct area){ to + bytes, offset + length };
	return to + (int64_t)(offset - begin);
}

static enum pack_codec codec_of(const struct pack *pack, uint64_t number)
{
	const struct pack_frame *frame = pack_frame_at(pack, number);

	if (pack->header.version > 1)
		return frame->codec;
	if (frame->codec)
		return PACK_CODEC_COUNT;
	return pack_frame_length(frame) < frame_size(pack, number) ? PACK_PLANES : PACK_RAW;
}

/* The limit on ranks keeps all the pages of a frame within the room of one. */
static bool can_lie_at(enum pack_codec codec, uint64_t offset, uint64_t length)
{
	if (codec == PACK_RANKS)
		return offset % FRAME_ALIGN == 0 && length <= FRAME_SIZE - IO_ALIGN;
	return codec == PACK_PLANES || (codec == PACK_RAW && (offset | length) % IO_ALIGN == 0);
}

/* `data` is NULL if the frame goes to the group's room. */
static int add_frame(struct group *group, uint64_t number, uint8_t *data, struct ckptfs_error *err)
{
	const struct pack *pack = group->pack;
	const struct pack_frame *frame = pack_frame_at(pack, number);
	uint64_t offset = frame->offset, length = pack_frame_length(frame);
	uint64_t size = frame_size(pack, number);
	struct member *member = &group->members[group->count++];
	enum pack_codec codec = codec_of(pack, number);

	if (offset < group->end || offset + length > pack->header.index_offset || length > size ||
	    !can_lie_at(codec, offset, length))
		return misplaced(pack, number, err);
	if (!data && codec != PACK_RANKS) {
		data = group->room.next;
		group->room = (struct area){ data + size, 0 };
	}
	*member = (struct member){ number, codec, data, data };
	if (codec == PACK_RAW)
		add_read(group, offset, length, data);
	else
		member->stored =
			add_coded(group, data ? &group->scratch : &group->room, offset, length);
	group->end = offset + length;
	return 0;
}

/* 0, -EBADMSG or -ENOMEM. */
static int expand(struct group *group, const struct member *member, uint32_t length, uint32_t size)
{
	if (member->codec == PACK_RAW) {
		memset(member->data + length, 0, size - length);
		return 0;
	}
	if (member->codec == PACK_PLANES) {
		if (!group->planes && !(group->planes = take_decoder(group->pack->shelf)))
			return -ENOMEM;
		return planes_decode(group->planes, member->stored, length, member->data, size);
	}
	if (!rank_is_sound(member->stored, length, size))
		return -EBADMSG;
	if (member->data)
		rank_decode(member->stored, member->data, size);
	return 0;
}

static int open_frame(struct group *group, const struct member *member, struct ckptfs_error *err)
{
	const struct pack *pack = group->pack;
	uint32_t length = pack_frame_length(pack_frame_at(pack, member->number));
	uint32_t size = frame_size(pack, member->number);
	int rc;

	TRY(check_sum(pack, member->number, member->stored, err));
	rc = expand(group, member, length, size);
	if (rc == -EBADMSG)
		return pack_damaged(pack, member->number, "cannot be decompressed", err);
	if (rc < 0)
		return error_no_memory(err);
	if (group->frames)
		*group->frames++ = member->data ?
					   (struct frame){ member->data, size, .coded = false } :
					   (struct frame){ member->stored, length, .coded = true };
	return 0;
}

static int flush(struct group *group, struct ckptfs_error *err)
{
	if (group->count)
		TRY(io_read(group->io, group->reads, group->read_count, err));
	for (size_t i = 0; i < group->count; i++)
		TRY(open_frame(group, &group->members[i], err));
	group->count = group->read_count = 0;
	group->scratch = (struct area){ io_scratch(group->io), 0 };
	return 0;
}

static bool is_cached(const struct store *store, struct io *io, const struct span *spans,
		      size_t count)
{
	const struct pack *pack = store->state;
	uint64_t stop = MIN(spans[count - 1].offset + spans[count - 1].length, pack->store.size);
	const struct pack_frame *first, *last;
	uint64_t begin, end;

	if (stop <= spans->offset)
		return false;
	first = pack_frame_at(pack, spans->offset / PACK_FRAME_SIZE);
	last = pack_frame_at(pack, (stop - 1) / PACK_FRAME_SIZE);
	begin = round_down(first->offset, IO_ALIGN);
	end = round_up(last->offset + pack_frame_length(last), IO_ALIGN);
	return end <= pack->header.index_offset && end - begin <= IO_SCRATCH_SIZE &&
	       io_is_cached(io, begin, end - begin);
}

int pack_read_frames(const struct store *store, struct io *io, const struct span *spans,
		     size_t count, uint8_t *room, struct frame *frames, struct ckptfs_error *err)
{
	CLEANUP(return_decoder)
	struct group group = { .pack = store->state, .io = io, .frames = frames };
	size_t limit = count && is_cached(store, io, spans, count) ? CACHED_GROUP : MAX_GROUP;

	group.room.next = room;
	group.scratch.next = io_scratch(io);
	if (!group.scratch.next)
		return error_no_memory(err);
	for (const struct span *span = spans; span < spans + count; span++) {
		uint64_t end = MIN(span->offset + span->length, store->size);

		for (uint64_t at = span->offset; at < end; at += PACK_FRAME_SIZE) {
			TRY(add_frame(&group, at / PACK_FRAME_SIZE,
				      room ? NULL : span->data + (at - span->offset), err));
			if (group.count == limit)
				TRY(flush(&group, err));
		}
	}
	return flush(&group, err);
}

static int decode(const struct store *store, struct io *io, const struct span *spans, size_t count,
		  struct ckptfs_error *err)
{
	return pack_read_frames(store, io, spans, count, NULL, NULL, err);
}

int pack_check_changes(const struct pack *pack, uint64_t number, struct ckptfs_error *err)
{
	const struct pack_frame *frame = pack_frame_at(pack, number);
	uint64_t length = pack_frame_length(frame);

	if (!(pack->header.features & PACK_FEATURE_DELTA) || length > CHANGES_MAX ||
	    (frame->offset | length) % FRAME_ALIGN ||
	    frame->offset + length > pack->header.index_offset)
		return misplaced(pack, number, err);
	return 0;
}

int pack_read_changes(const struct pack *pack, struct io *io, const struct span *spans,
		      size_t count, uint8_t *room, size_t size, struct frame *changes,
		      struct ckptfs_error *err)
{
	struct group group = { .scratch.next = room };
	size_t got = 0;

	TRY(io_open(io, pack->store.file, err));
	for (; got < count && group.scratch.next < room + size - FRAME_SIZE; got++) {
		uint64_t number = spans[got].offset / FRAME_SIZE;
		const struct pack_frame *frame = pack_frame_at(pack, number);
		uint32_t length = pack_frame_length(frame);

		if (frame->offset < group.scratch.end)
			return misplaced(pack, number, err);
		if (group.read_count == MAX_GROUP) {
			TRY(io_read(io, group.reads, group.read_count, err));
			group.read_count = 0;
		}
		changes[got] =
			(struct frame){ add_coded(&group, &group.scratch, frame->offset, length),
					length, .coded = true };
	}
	TRY(io_read(io, group.reads, group.read_count, err));
	for (size_t i = 0; i < got; i++) {
		uint64_t number = spans[i].offset / FRAME_SIZE;

		TRY(check_sum(pack, number, changes[i].data, err));
		if (!changes_are_sound(changes[i].data, changes[i].length))
			return pack_damaged(pack, number, "cannot be decompressed", err);
	}
	return (int)got;
}

const struct store_codec pack_codec_plain = { .grain = PACK_FRAME_SIZE, .decode = decode };
const struct store_codec pack_codec_planes = { .grain = PACK_FRAME_SIZE,
					       .compressed = true,
					       .decode = decode };
const struct store_codec pack_codec_compressed = { .grain = PACK_FRAME_SIZE,
						   .compressed = true,
						   .decode = decode,
						   .frames = pack_read_frames,
						   .is_cached = is_cached };
const struct store_codec pack_codec_delta = {
	.grain = PACK_FRAME_SIZE, .compressed = true, .has_base = true, .decode = decode
};
