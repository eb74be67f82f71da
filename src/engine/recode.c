#include "engine/recode.h"

#define TABLE_SIZE (SLOT_FRAMES * sizeof(struct frame))
#define ALL_PAGES ((1U << FRAME_SIZE / IO_ALIGN) - 1)

struct recoding {
	struct pool *pool;
	struct slot *plain, *old; /* the block, and its earlier coded form or NULL */
	struct pages plain_pages, old_pages;
	struct slot *draft, *coded;
	struct frame frames[SLOT_FRAMES];
	uint64_t size, plain_size; /* of those, and of what they hold */
};

static void recoding_free(struct recoding *recoding)
{
	pool_release(recoding->pool, recoding->plain);
	pool_release(recoding->pool, recoding->old);
	pool_release(recoding->pool, recoding->draft);
	pool_release(recoding->pool, recoding->coded);
}

/* Gives the frame's bytes from both forms of the block. Pages that neither has are zero. */
static const uint8_t *gather(const struct recoding *recoding, size_t f, uint8_t *room)
{
	const uint8_t *plain = slot_data(recoding->plain) + f * FRAME_SIZE;
	unsigned pages = pages_in_frame(&recoding->plain_pages, f);

	if (pages == ALL_PAGES)
		return plain;
	if (pages_in_frame(&recoding->old_pages, f))
		frame_decode(&recoded_frames(recoding->old)[f], room);
	else
		memset(room, 0, FRAME_SIZE);
	for (size_t at = 0; pages; at += IO_ALIGN, pages >>= 1)
		if (pages & 1)
			memcpy(room + at, plain + at, IO_ALIGN);
	return room;
}

static void add_frame(struct recoding *recoding, size_t f)
{
	struct rank_format format = rank_format_of(slot_dtypes(recoding->plain)[f]);
	uint8_t *to = slot_data(recoding->draft) + recoding->size;
	_Alignas(FRAME_ALIGN) uint8_t room[FRAME_SIZE];
	struct frame frame;

	if (pages_in_frame(&recoding->plain_pages, f)) {
		const uint8_t *data = gather(recoding, f, room);
		uint32_t length = format.width ? rank_encode(format, data, FRAME_SIZE, to) : 0;

		frame = (struct frame){ length ? to : data, length ?: FRAME_SIZE,
					.coded = length != 0 };
	} else if (pages_in_frame(&recoding->old_pages, f)) {
		frame = recoded_frames(recoding->old)[f];
	} else {
		return;
	}
	if (frame.data != to)
		frame.data = memcpy(to, frame.data, frame.length);
	recoding->frames[f] = frame;
	recoding->size += frame.length;
	recoding->plain_size += FRAME_SIZE;
}

/* Moves the draft into a slot of just its size. */
static void settle(struct recoding *recoding)
{
	uint8_t *data = slot_data(recoding->coded);
	const uint8_t *draft = slot_data(recoding->draft);

	for (size_t f = 0; f < SLOT_FRAMES; f++)
		if (recoding->frames[f].data)
			recoding->frames[f].data =
				data + TABLE_SIZE + (recoding->frames[f].data - draft);
	memcpy(data, recoding->frames, TABLE_SIZE);
	memcpy(data + TABLE_SIZE, draft, recoding->size);
}

static bool has_floats(struct slot *slot)
{
	for (size_t f = 0; f < SLOT_FRAMES; f++)
		if (rank_format_of(slot_dtypes(slot)[f]).width)
			return true;
	return false;
}

int recode_block(struct pool *pool, const struct block_id *id, enum keep keep)
{
	CLEANUP(recoding_free) struct recoding recoding = { .pool = pool };
	const struct block_id coded_id = block_id_coded(*id);

	recoding.plain = pool_find(pool, id, &recoding.plain_pages);
	if (!recoding.plain || !has_floats(recoding.plain))
		return 0;
	recoding.old = pool_find(pool, &coded_id, &recoding.old_pages);
	recoding.draft = pool_borrow(pool, slot_node(recoding.plain), 0);
	if (!recoding.draft)
		return 0;
	for (size_t f = 0; f < SLOT_FRAMES; f++)
		add_frame(&recoding, f);
	if (!recoding.size || !rank_is_worthwhile(recoding.size, recoding.plain_size))
		return 0;
	recoding.coded =
		pool_borrow_sized(pool, slot_node(recoding.plain), TABLE_SIZE + recoding.size);
	if (!recoding.coded)
		return 0;
	settle(&recoding);
	pages_unite(&recoding.old_pages, &recoding.plain_pages);
	return pool_replace(pool, recoding.plain, recoding.coded, &recoding.old_pages, keep);
}
