#include "engine/coded.h"

#include "engine/recode.h"

/* Frames that stay in a core's own cache until it decodes them. */
#define HOST_STEP 4U

_Static_assert(FRAME_SIZE + MAX_DELTAS * CHANGES_MAX <= LANE_SIZE, "any one frame fits in a lane");

struct carrier {
	struct block *block;
	struct uploader *uploader;
	uint64_t wanted; /* a bit for each frame */
	struct frame frames[SLOT_FRAMES];
	const struct frame *cached; /* the cache's frames, if they come from there */
};

static struct carrier carrier_of(struct block *block)
{
	struct carrier carrier = { .block = block, .uploader = &block->worker->uploader };

	for (unsigned f = 0; f < SLOT_FRAMES; f++)
		carrier.wanted |= (uint64_t)(pages_in_frame(&block->pages, f) != 0) << f;
	return carrier;
}

#define FOR_EACH_FRAME(f, set)                                                    \
	for (uint64_t left_ = (set), f; left_ && (f = __builtin_ctzll(left_), 1); \
	     left_ &= left_ - 1)

static size_t spans_of(const struct block *block, uint64_t set, struct span *spans)
{
	size_t count = 0;

	FOR_EACH_FRAME(f, set)
		spans[count++] = (struct span){ block->base + f * FRAME_SIZE, FRAME_SIZE, NULL };
	return count;
}

/* Brings some frames into `room`. */
static int fetch(struct carrier *carrier, uint64_t set, uint8_t *room)
{
	struct block *block = carrier->block;
	const struct store *store = block->unit->store;
	struct frame fetched[SLOT_FRAMES], *next = fetched;
	struct span spans[SLOT_FRAMES] = { 0 };

	if (carrier->cached) {
		FOR_EACH_FRAME(f, set) {
			carrier->frames[f] = carrier->cached[f];
			carrier->frames[f].data =
				memcpy(room, carrier->cached[f].data, carrier->cached[f].length);
			room += carrier->cached[f].length;
		}
		return 0;
	}
	TRY(store->codec->frames(store, block->worker->io, spans, spans_of(block, set, spans), room,
				 fetched, block->err));
	FOR_EACH_FRAME(f, set)
		carrier->frames[f] = *next++;
	return 0;
}

struct delivery {
	struct carrier *carrier;
	const struct frame *frame;
	struct host_frame *decoded; /* for host memory */
};

static int decode(void *arg, const struct request *request, struct copy *copy)
{
	const struct delivery *delivery = arg;
	struct carrier *carrier = delivery->carrier;

	if (request->gpu)
		return uploader_decode(carrier->uploader, request, delivery->frame, copy,
				       carrier->block->err);
	return block_copy_to_host(carrier->block, request->tensor, copy, delivery->frame,
				  delivery->decoded);
}

static int deliver(struct carrier *carrier, const struct frame *frames, uint64_t set)
{
	const struct block *block = carrier->block;
	struct host_frame decoded;
	struct delivery delivery = { carrier, NULL, &decoded };

	decoded.frame = NULL;
	FOR_EACH_FRAME(f, set) {
		delivery.frame = &frames[f];
		TRY(unit_copies(block->worker->plan, block->unit, block->base + f * FRAME_SIZE,
				FRAME_SIZE, decode, &delivery));
	}
	return 0;
}

/* Takes up to `count` of the first frames out of the set. */
static uint64_t take_frames(uint64_t *set, unsigned count)
{
	uint64_t before = *set;

	while (count-- && *set)
		*set &= *set - 1;
	return before ^ *set;
}

static int borrow_slot(struct block *block, uint64_t needed)
{
	struct uploader *uploader = &block->worker->uploader;

	TRY(uploader_next(uploader, block->err));
	block->slot = pool_borrow(uploader->engine->pool, block_numa_node(block), needed);
	if (!block->slot)
		return error_no_memory(block->err);
	uploader_adopt(uploader, block->slot);
	return 0;
}

/* Storage and the GPU both want few, large requests. 0 if the slot is not pinned. */
static int carry_to_kernel(struct carrier *carrier)
{
	struct block *block = carrier->block;
	bool pinned;

	TRY(borrow_slot(block, SLOT_SIZE));
	pinned = uploader_pin_block(carrier->uploader, block->gpu);
	if (pinned) {
		TRY(fetch(carrier, carrier->wanted, slot_data(block->slot)));
		TRY(deliver(carrier, carrier->frames, carrier->wanted));
	}
	TRY(uploader_flush(carrier->uploader, block->err));
	return pinned;
}

static int carry_to_host(struct carrier *carrier)
{
	struct block *block = carrier->block;

	if (!carrier->cached)
		TRY(borrow_slot(block, (uint64_t)HOST_STEP * FRAME_SIZE));
	for (uint64_t left = carrier->wanted; left;) {
		uint64_t set = take_frames(&left, HOST_STEP);

		if (!carrier->cached)
			TRY(fetch(carrier, set, slot_data(block->slot)));
		TRY(deliver(carrier, carrier->cached ?: carrier->frames, set));
	}
	TRY(uploader_flush(carrier->uploader, block->err));
	return 1;
}

static bool goes_to_host(const struct block *block)
{
	return !block->gpu && block->has_rows && block->is_aligned;
}

static bool goes_to_kernel(const struct block *block)
{
	struct worker *worker = block->worker;

	if (!block->can_use_kernel || worker->uploader.brief)
		return false;
	if (gpu_has_kernels(block->gpu))
		return true;
	worker->tally.paths |= PATH_NO_KERNEL;
	return false;
}

/* Carries as many of a delta's frames as the room holds, and takes them out of the set. */
static int carry_traced(struct carrier *carrier, uint64_t *left, uint8_t *room, uint64_t size)
{
	struct block *block = carrier->block;
	const struct pack *pack = block->unit->store->state;
	const struct chain_reader reader = worker_chain_reader(block->worker);
	struct frame fetched[SLOT_FRAMES], *next = fetched;
	struct trace traces[SLOT_FRAMES];
	unsigned count = 0;
	uint64_t set;

	FOR_EACH_FRAME(f, *left) {
		TRY(chain_trace(pack, block->base / FRAME_SIZE + f, 0, &traces[count], block->err));
		if (trace_room(&traces[count]) > size)
			break;
		size -= trace_room(&traces[count++]);
	}
	set = take_frames(left, count);
	TRY(chain_fetch(&reader, pack, traces, count, room, fetched, block->err));
	FOR_EACH_FRAME(f, set)
		carrier->frames[f] = *next++;
	TRY(deliver(carrier, carrier->frames, set));
	return uploader_flush(carrier->uploader, block->err);
}

/* A delta's changes reach the sink beside the frames under them. 0 if the room is not pinned. */
static int carry_chain(struct block *block)
{
	struct carrier carrier = carrier_of(block);
	struct uploader *uploader = carrier.uploader;
	bool in_lanes = block->gpu && !uploader->one_lane;

	if (!goes_to_kernel(block) && !goes_to_host(block))
		return 0;
	for (uint64_t left = carrier.wanted; left;) {
		uint8_t *room;
		int ready;

		if (in_lanes) {
			ready = uploader_take_lane(uploader, block->gpu, &room, block->err);
		} else {
			TRY(borrow_slot(block, LANE_SIZE));
			room = slot_data(block->slot);
			ready = !block->gpu || uploader_pin_block(uploader, block->gpu);
		}
		if (ready <= 0)
			return ready ?: uploader_flush(uploader, block->err);
		TRY(carry_traced(&carrier, &left, room, in_lanes ? LANE_SIZE : SLOT_SIZE));
	}
	return 1;
}

int coded_is_in_page_cache(struct block *block)
{
	const struct store *store = block->unit->store;
	struct span spans[SLOT_FRAMES] = { 0 };

	TRY(block_open(block));
	return store->codec->is_cached(store, block->worker->io, spans,
				       spans_of(block, carrier_of(block).wanted, spans));
}

int coded_try_store(struct block *block)
{
	const struct transfer *transfer = block->worker->transfer;
	const struct store *store = block->unit->store;
	bool may_keep = transfer->keep && transfer->engine->settings.cache;
	struct carrier carrier;
	int is_cached, rc;

	if (!store->codec || transfer->discard ||
	    pool_has_block(transfer->engine->pool, &block->id))
		return 0;
	if (store->codec->has_base && !may_keep)
		return block_checked(block, carry_chain(block));
	if (!store->codec->frames)
		return 0;
	carrier = carrier_of(block);
	is_cached = coded_is_in_page_cache(block);
	TRY(is_cached);
	/* What the cache would keep must go through it. */
	if (may_keep && (!is_cached || block_gives_little(block, &block->pages)))
		return 0;
	if (goes_to_kernel(block))
		rc = carry_to_kernel(&carrier);
	else if (is_cached && goes_to_host(block))
		rc = carry_to_host(&carrier);
	else
		return 0;
	return block_checked(block, rc);
}

/* For copies that no sink takes frame by frame. */
static int carry_decoded(struct carrier *carrier)
{
	struct block *block = carrier->block;

	TRY(borrow_slot(block, pages_end(&block->pages)));
	FOR_EACH_FRAME(f, carrier->wanted)
		frame_decode(&carrier->cached[f], slot_data(block->slot) + f * FRAME_SIZE);
	TRY(block_deliver(block, uploader_copy));
	TRY(uploader_flush(carrier->uploader, block->err));
	return 1;
}

/* The cache stays unpinned: pinning takes longer than a load, and a fresh copy is read faster. */
static int carry_cached(struct block *block, const struct slot *slot)
{
	struct carrier carrier = carrier_of(block);

	carrier.cached = recoded_frames(slot);
	if (goes_to_host(block))
		return carry_to_host(&carrier);
	return (goes_to_kernel(block) ? carry_to_kernel(&carrier) : 0) ?: carry_decoded(&carrier);
}

int coded_try_cache(struct block *block)
{
	const struct transfer *transfer = block->worker->transfer;
	struct pool *pool = transfer->engine->pool;
	struct block_id id = block_id_coded(block->id);
	struct pages missing = block->pages, valid;
	struct slot *slot = transfer->engine->settings.cache ? pool_find(pool, &id, &valid) : NULL;
	int rc = 0;

	if (!slot)
		return 0;
	pages_subtract(&missing, &valid);
	if (!pages_bytes(&missing) &&
	    (transfer->keep != KEEP_HELD || !pool_keep(pool, slot, KEEP_HELD))) {
		block->worker->tally.cache += pages_bytes(&block->pages);
		rc = transfer->discard ? 1 : carry_cached(block, slot);
	}
	pool_release(pool, slot);
	return rc;
}
