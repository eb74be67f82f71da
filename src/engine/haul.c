#include "engine/haul.h"

#include "base/memory.h"
#include "engine/trace.h"
#include "plan/plan.h"

#define HAUL_BLOCKS 32U
#define HAUL_FRAMES (HAUL_BLOCKS * SLOT_FRAMES)
/* The room of a level. A server sends FAR_ROOM in half the time that it takes to answer. */
#define FAR_ROOM (2 * MIB)
#define NEAR_ROOM (512 * KIB)
/* Enough to fetch one haul of the longest chain while another is used. */
#define MAX_LEVELS (2 * MAX_DELTAS)

/* What one delta gives to a haul. */
struct level {
	uint8_t *room;
	atomic_bool has_arrived;
	size_t count; /* of `changes`, which may lack the last ones */
	struct frame changes[HAUL_FRAMES];
	uint16_t places[HAUL_FRAMES]; /* in `changes`, of each frame that reaches this level */
	SLIST_ENTRY(level) link;
};

struct haul {
	struct hauls *hauls;
	const struct store *store;
	uint64_t first;		     /* the number of its first frame */
	uint8_t depths[HAUL_FRAMES]; /* 0 for a frame that is not wanted */
	unsigned depth, units;
	unsigned turns; /* taken so far */
	unsigned users; /* the turns that have not ended, and one more while it is the newest */
	struct level *levels[MAX_DELTAS];
};

static size_t room_of(const struct hauls *hauls)
{
	return hauls->is_far ? FAR_ROOM : NEAR_ROOM;
}

static unsigned share_of_levels(const struct transfer *transfer)
{
	unsigned all;

	/* Loads that share a cache would each fetch changes for blocks that only one reads. */
	if (transfer->engine->settings.cache)
		return 0;
	if (!transfer->width)
		return MAX_LEVELS;
	/* It is one of several side by side, which divide the levels as they do the threads. */
	all = engine_width(transfer->engine, transfer->catalog);
	return MAX_LEVELS * MIN(transfer->width, all) / all;
}

void hauls_init(struct hauls *hauls, const struct transfer *transfer, const struct plan *plan,
		bool is_far)
{
	*hauls = (struct hauls){ .transfer = transfer,
				 .plan = plan,
				 .is_far = is_far,
				 .max_levels = share_of_levels(transfer),
				 .lock = PTHREAD_MUTEX_INITIALIZER,
				 .changed = PTHREAD_COND_INITIALIZER };
}

unsigned hauls_count_levels(const struct hauls *hauls)
{
	const struct catalog *link = hauls->transfer->catalog;
	unsigned count = 0;

	while (count < hauls->max_levels && (link = delta_base(link)))
		count++;
	return count;
}

static void release(struct haul *haul)
{
	struct hauls *hauls;

	if (!haul)
		return;
	hauls = haul->hauls;
	LOCKED(&hauls->lock);
	if (--haul->users)
		return;
	for (unsigned i = 0; i < haul->depth; i++)
		SLIST_INSERT_HEAD(&hauls->spare, haul->levels[i], link);
	hauls->levels -= haul->depth;
	pthread_cond_broadcast(&hauls->changed);
	free(haul);
}

void haul_end_turn(struct haul_turn *turn)
{
	release(turn->haul);
}

void hauls_free(struct hauls *hauls)
{
	release(hauls->newest);
	for (struct level *level; (level = SLIST_FIRST(&hauls->spare)); free(level)) {
		SLIST_REMOVE_HEAD(&hauls->spare, link);
		free(level->room);
	}
}

/* ---- Choosing its units ---- */

static uint64_t first_frame(const struct unit *unit)
{
	return unit->block * BLOCK_SIZE_BYTES / FRAME_SIZE;
}

static int mark_pages(void *pages, const struct request *request, struct copy *copy)
{
	(void)request;
	copy_mark_pages(copy, pages);
	return 0;
}

/* Adds a unit's changes to the room `taken` in each level. Returns the largest, or a failure. */
static int64_t survey(struct haul *haul, const struct unit *unit, uint64_t *taken)
{
	uint8_t *depths = haul->depths + (first_frame(unit) - haul->first);
	struct pages pages = { 0 };
	uint64_t most = 0;

	unit_copies(haul->hauls->plan, unit, unit->block * BLOCK_SIZE_BYTES, BLOCK_SIZE_BYTES,
		    mark_pages, &pages);
	for (unsigned f = 0; f < SLOT_FRAMES; f++) {
		const struct pack *pack = unit->store->state;
		struct trace trace;

		if (!pages_in_frame(&pages, f))
			continue;
		TRY(chain_trace(pack, first_frame(unit) + f, 0, &trace, NULL));
		depths[f] = (uint8_t)trace.depth;
		for (unsigned i = 0; i < trace.depth; i++, pack = pack->below) {
			bool adjoins = f && depths[f - 1] > i;

			taken[i] += pack_frame_length(pack_frame_at(pack, trace.number)) +
				    (adjoins ? 0 : 2 * IO_ALIGN);
			most = MAX(most, taken[i]);
		}
	}
	return (int64_t)most;
}

/* Takes the first unit, and then as many as there is room for. */
static void choose_units(struct haul *haul, struct unit unit)
{
	uint64_t taken[MAX_DELTAS] = { 0 }, end = unit.block + HAUL_BLOCKS;

	do {
		int64_t most = survey(haul, &unit, taken);

		if (haul->units &&
		    (most < 0 || (uint64_t)most > room_of(haul->hauls) - FRAME_SIZE)) {
			memset(haul->depths + (first_frame(&unit) - haul->first), 0, SLOT_FRAMES);
			break;
		}
		haul->units++;
	} while (plan_next_unit(haul->hauls->plan, &unit) && unit.store == haul->store &&
		 unit.block < end);
}

static struct level *new_level(size_t room)
{
	struct level *level = malloc(sizeof(*level));

	if (level && !(level->room = alloc_for_io(room)))
		free(TAKE(level));
	return level;
}

/* Waits for older hauls to make way. The haul gets fewer levels if memory is short. */
static void take_levels(struct haul *haul, unsigned count)
{
	struct hauls *hauls = haul->hauls;

	LOCKED(&hauls->lock);
	while (hauls->levels + count > hauls->max_levels)
		pthread_cond_wait(&hauls->changed, &hauls->lock);
	for (; haul->depth < count; hauls->levels++) {
		struct level *level = SLIST_FIRST(&hauls->spare);

		if (level)
			SLIST_REMOVE_HEAD(&hauls->spare, link);
		else if (!(level = new_level(room_of(haul->hauls))))
			return;
		level->has_arrived = false;
		haul->levels[haul->depth++] = level;
	}
}

static struct haul *new_haul(struct hauls *hauls, const struct unit *first)
{
	struct haul *haul = malloc(sizeof(*haul));
	unsigned depth = 0;

	if (!haul)
		return NULL;
	*haul = (struct haul){
		.hauls = hauls, .store = first->store, .first = first_frame(first), .users = 1
	};
	choose_units(haul, *first);
	for (size_t i = 0; i < HAUL_FRAMES; i++)
		depth = MAX(depth, haul->depths[i]);
	/* From a disk, one unit's changes are best read by itself. */
	if (haul->units > 1 || hauls->is_far)
		take_levels(haul, MIN(depth, hauls->max_levels));
	return haul;
}

struct haul_turn hauls_take_turn(struct hauls *hauls, const struct unit *next)
{
	struct haul *haul = hauls->newest;
	unsigned turn;

	if (!next->store->codec || !next->store->codec->has_base || !hauls->max_levels)
		return (struct haul_turn){ 0 };
	if (!haul || haul->turns == haul->depth + haul->units) {
		release(haul);
		haul = hauls->newest = new_haul(hauls, next);
	}
	if (!haul)
		return (struct haul_turn){ 0 };
	LOCKED(&hauls->lock);
	haul->users++;
	turn = haul->turns++;
	return (struct haul_turn){ haul, turn < haul->depth, turn };
}

/* ---- Fetching ---- */

static int read_level(const struct haul *haul, unsigned depth, struct io *io)
{
	const struct pack *pack = haul->store->state;
	struct level *level = haul->levels[depth];
	struct span spans[HAUL_FRAMES];
	size_t count = 0;
	int got;

	for (unsigned i = 0; i < depth; i++)
		pack = pack->below;
	memset(level->places, 0xff, sizeof(level->places));
	for (size_t i = 0; i < HAUL_FRAMES; i++) {
		if (haul->depths[i] <= depth)
			continue;
		level->places[i] = (uint16_t)count;
		spans[count++].offset = (haul->first + i) * FRAME_SIZE;
	}
	got = pack_read_changes(pack, io, spans, count, level->room, room_of(haul->hauls),
				level->changes, NULL);
	return io_check(io, NULL) ?: got;
}

void haul_fetch(const struct haul_turn *turn, struct io *io)
{
	struct haul *haul = turn->haul;
	struct level *level = haul->levels[turn->level];
	int got = read_level(haul, turn->level, io);

	level->count = (size_t)MAX(got, 0);
	LOCKED(&haul->hauls->lock);
	level->has_arrived = true;
	pthread_cond_broadcast(&haul->hauls->changed);
}

const struct frame *haul_await(struct haul *haul, unsigned depth, uint64_t number)
{
	const struct level *level = depth < haul->depth ? haul->levels[depth] : NULL;
	size_t place;

	if (!level)
		return NULL;
	if (!level->has_arrived) {
		LOCKED(&haul->hauls->lock);
		while (!level->has_arrived)
			pthread_cond_wait(&haul->hauls->changed, &haul->hauls->lock);
	}
	place = level->places[number - haul->first];
	return place < level->count ? &level->changes[place] : NULL;
}
