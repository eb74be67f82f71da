#include "engine/chain.h"

#include "codec/differ.h"

struct requests {
	struct request *items;
	size_t count, capacity;
};

static void requests_free(struct requests *requests)
{
	free(requests->items);
}

static int ask_for_span(const struct extents *extents, const struct span *span,
			struct requests *requests, struct ckptfs_error *err)
{
	uint64_t end = span->offset + span->length;
	const struct extent *extent;

	extents_clear_gaps(extents, span);
	FOR_EACH_EXTENT(extent, extents, span->offset, end)
	{
		uint64_t begin = MAX(extent->offset, span->offset), at = begin - span->offset;
		struct request *request;

		if (!extent->base)
			continue;
		request = ARRAY_PUSH(requests);
		if (!request)
			return error_no_memory(err);
		*request = (struct request){ .tensor = extent->base,
					     .start = extent->start,
					     .size = extent->size,
					     .skip = begin - extent->offset,
					     .length = MIN(extent->offset + extent->length, end) -
						       begin,
					     .address = (uintptr_t)span->data + at };
	}
	return 0;
}

int chain_read_base(const struct chain_reader *reader, const struct catalog *base,
		    const struct extents *extents, const struct span *spans, size_t count,
		    struct ckptfs_error *err)
{
	CLEANUP(requests_free) struct requests requests = { 0 };
	const struct transfer *outer = reader->outer;
	struct tally tally = { 0 };
	struct transfer transfer = {
		.engine = outer->engine, .catalog = base, .width = 1, .tally = &tally
	};
	int rc;

	for (size_t i = 0; i < count; i++)
		TRY(ask_for_span(extents, &spans[i], &requests, err));
	transfer.requests = requests.items;
	transfer.count = requests.count;
	rc = reader->run(&transfer, err);
	if (outer->tally) {
		outer->tally->disk += tally.disk;
		outer->tally->page_cache += tally.page_cache;
		outer->tally->paths |= tally.paths;
	}
	/* These requests are not the caller's. */
	if (rc < 0 && err)
		err->request = -1;
	return rc;
}

/* One call's work, which goes down the packs one at a time. */
struct descent {
	const struct chain_reader *reader;
	const struct pack *pack;
	uint32_t level; /* of `pack`, from 0 */
	const struct trace *traces;
	size_t count;
	struct frame *frames;
	uint8_t *room;
	/* Each has an item for every trace. */
	struct span *spans;
	struct frame *fetched;
	struct ckptfs_error *err;
};

static bool ends_here(const struct descent *descent, const struct trace *trace,
		      enum footing footing)
{
	return trace->footing == footing && trace->depth == descent->level + (footing != ON_FRAME);
}

static int fetch_frames(struct descent *descent)
{
	const struct frame *next = descent->fetched;
	uint8_t *room = descent->room;
	size_t count = 0;

	for (const struct trace *it = descent->traces; it < descent->traces + descent->count;
	     it++) {
		if (!ends_here(descent, it, ON_FRAME))
			continue;
		descent->spans[count++] =
			(struct span){ it->number * FRAME_SIZE, FRAME_SIZE, NULL };
		descent->room += it->room;
	}
	if (!count)
		return 0;
	TRY(io_open(descent->reader->io, descent->pack->store.file, descent->err));
	TRY(pack_read_frames(&descent->pack->store, descent->reader->io, descent->spans, count,
			     room, descent->fetched, descent->err));
	for (size_t i = 0; i < descent->count; i++) {
		if (!ends_here(descent, &descent->traces[i], ON_FRAME))
			continue;
		descent->frames[i].data = next->data;
		descent->frames[i].length = next->length;
		descent->frames[i].coded = next++->coded;
	}
	return 0;
}

static int fetch_tensors(struct descent *descent)
{
	const struct pack *pack = descent->pack;
	struct span *spans = descent->spans;
	size_t count = 0;

	for (size_t i = 0; i < descent->count; i++) {
		uint64_t offset = descent->traces[i].number * FRAME_SIZE;

		if (!ends_here(descent, &descent->traces[i], ON_TENSORS))
			continue;
		if (!count || spans[count - 1].offset + spans[count - 1].length != offset)
			spans[count++] = (struct span){ offset, 0, descent->room };
		spans[count - 1].length += FRAME_SIZE;
		descent->frames[i].data = descent->room;
		descent->frames[i].length = MIN(FRAME_SIZE, pack->store.size - offset);
		descent->room += FRAME_SIZE;
	}
	return count ? chain_read_base(descent->reader, pack->packs->base, &pack->sources, spans,
				       count, descent->err) :
		       0;
}

static int add_changes(struct descent *descent, size_t i, const struct frame *changes)
{
	const struct changes_head *head = (const struct changes_head *)changes->data;
	const struct trace *trace = &descent->traces[i];
	const struct pack *pack = descent->pack;
	struct frame *frame = &descent->frames[i];

	/* Sums of different widths would depend on their order. */
	if (frame->changes_length && head->width != frame_changes_width(frame))
		return pack_damaged(pack, trace->number, "differs in width from a frame above it",
				    descent->err);
	if (ends_here(descent, trace, ON_TENSORS) &&
	    !pack_checksum_is(head->before, frame->data, frame->length, trace->number))
		return error_set(descent->err, EBADMSG,
				 "%s: its base, %s, is damaged or is not the one that it was "
				 "written on: frame %" PRIu64 " finds other values there",
				 pack->store.file->path, pack->packs->base->path, trace->number);
	memcpy((uint8_t *)frame->changes + frame->changes_length, changes->data, changes->length);
	frame->changes_length += changes->length;
	return 0;
}

/* Reads the changes of the traces from `first` on. */
static int read_changes(struct descent *descent, size_t first)
{
	struct io *io = descent->reader->io;
	size_t count = 0, next = first;

	if (!io_scratch(io))
		return error_no_memory(descent->err);
	for (size_t i = first; i < descent->count; i++)
		if (descent->traces[i].depth > descent->level)
			descent->spans[count++].offset = descent->traces[i].number * FRAME_SIZE;
	for (size_t done = 0; done < count;) {
		int got = pack_read_changes(descent->pack, io, descent->spans + done, count - done,
					    io_scratch(io), IO_SCRATCH_SIZE, descent->fetched,
					    descent->err);

		TRY(got);
		for (int i = 0; i < got; next++)
			if (descent->traces[next].depth > descent->level)
				TRY(add_changes(descent, next, &descent->fetched[i++]));
		done += (size_t)got;
	}
	return 0;
}

static int fetch_changes(struct descent *descent)
{
	struct haul *haul = descent->reader->haul;

	for (size_t i = 0; i < descent->count; i++) {
		const struct trace *trace = &descent->traces[i];
		const struct frame *changes;

		if (trace->depth <= descent->level)
			continue;
		changes = haul ? haul_await(haul, descent->level, trace->number) : NULL;
		if (!changes)
			return read_changes(descent, i);
		TRY(add_changes(descent, i, changes));
	}
	return 0;
}

static int fetch_footings(struct descent *descent)
{
	TRY(fetch_frames(descent));
	return fetch_tensors(descent);
}

/* Takes a step at each of so many levels. */
static int descend(struct descent descent, uint32_t levels, int (*step)(struct descent *descent))
{
	for (; descent.level < levels; descent.pack = descent.pack->below, descent.level++)
		TRY(step(&descent));
	return 0;
}

int chain_fetch(const struct chain_reader *reader, const struct pack *pack,
		const struct trace *traces, size_t count, uint8_t *room, struct frame *frames,
		struct ckptfs_error *err)
{
	AUTO_FREE struct span *spans = calloc(count + 1, sizeof(*spans));
	AUTO_FREE struct frame *fetched = calloc(count + 1, sizeof(*fetched));
	struct descent descent = {
		reader, pack, 0, traces, count, frames, room, spans, fetched, err
	};
	uint32_t levels = 0;

	if (!spans || !fetched)
		return error_no_memory(err);
	for (size_t i = 0; i < count; i++) {
		room += traces[i].room;
		levels = MAX(levels, traces[i].depth + (traces[i].footing == ON_FRAME));
	}
	for (size_t i = 0; i < count; room += traces[i++].changes_room)
		frames[i] = (struct frame){ .data = room, .changes = room };
	/* Meanwhile other threads may be fetching the changes. */
	TRY(descend(descent, levels, fetch_footings));
	return descend(descent, levels, fetch_changes);
}

struct decoding {
	struct pool *pool;
	struct slot *slot;
	struct trace traces[SLOT_FRAMES];
	uint8_t *places[SLOT_FRAMES];
	size_t count;
	uint64_t room;
};

static void decoding_free(struct decoding *decoding)
{
	pool_release(decoding->pool, decoding->slot);
}

static int decode_traced(const struct chain_reader *reader, const struct pack *pack,
			 struct decoding *decoding, struct ckptfs_error *err)
{
	struct frame frames[SLOT_FRAMES];

	if (!decoding->slot && !(decoding->slot = pool_borrow(decoding->pool, -1, decoding->room)))
		return error_no_memory(err);
	TRY(chain_fetch(reader, pack, decoding->traces, decoding->count, slot_data(decoding->slot),
			frames, err));
	for (size_t i = 0; i < decoding->count; i++)
		frame_decode(&frames[i], decoding->places[i]);
	decoding->count = decoding->room = 0;
	return 0;
}

int chain_decode(const struct chain_reader *reader, const struct store *store,
		 const struct span *spans, size_t count, struct ckptfs_error *err)
{
	CLEANUP(decoding_free) struct decoding decoding = { .pool = reader->outer->engine->pool };

	for (const struct span *span = spans; span < spans + count; span++) {
		uint64_t end = MIN(span->offset + span->length, store->size);

		for (uint64_t at = span->offset; at < end; at += FRAME_SIZE) {
			struct trace trace;

			TRY(chain_trace(store->state, at / FRAME_SIZE, 0, &trace, err));
			if (decoding.room + trace_room(&trace) > SLOT_SIZE)
				TRY(decode_traced(reader, store->state, &decoding, err));
			decoding.places[decoding.count] = span->data + (at - span->offset);
			decoding.traces[decoding.count++] = trace;
			decoding.room += trace_room(&trace);
		}
	}
	return decoding.count ? decode_traced(reader, store->state, &decoding, err) : 0;
}
