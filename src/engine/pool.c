/*
 * Loads sweep a checkpoint from end to end, so plain LRU would evict each block of a checkpoint
 * larger than the cache just before its next use. Instead, a checkpoint never displaces its own
 * stable blocks. Its surplus turns over in an eighth of the cache, where ranks that run close
 * together still find one another's reads.
 */
#include "engine/pool.h"

#include "base/table.h"
#include "engine/slabs.h"

#define KEY_SIZE offsetof(struct block_id, owner)

TAILQ_HEAD(slots, slot);

struct pool {
	pthread_mutex_t lock;
	pthread_cond_t filled;
	uint64_t limit;	     /* in bytes */
	uint64_t max_spares; /* in slots */
	struct table blocks;
	struct slots shelves[SHELF_COUNT]; /* the idle slots, longest idle first */
	uint64_t counts[SHELF_COUNT];	   /* bytes, idle or not */
	uint64_t in_use, idle_spares;
	LIST_HEAD(, slot) all, changed;
	struct slabs slabs;
	struct pins pins;
};

/* Holds the pool's lock for a scope, and afterwards frees the slots that were let go in it. */
struct visit {
	struct pool *pool;
	struct slots doomed;
};

static void end_visit(struct visit *visit)
{
	pthread_mutex_unlock(&visit->pool->lock);
	for (struct slot *slot = TAILQ_FIRST(&visit->doomed), *next; slot; slot = next) {
		next = TAILQ_NEXT(slot, on_shelf);
		slot_free(&visit->pool->slabs, &visit->pool->pins, slot);
	}
}

#define VISIT(visit, pool)                                                                        \
	CLEANUP(end_visit) struct visit visit = { pool, TAILQ_HEAD_INITIALIZER((visit).doomed) }; \
	pthread_mutex_lock(&(pool)->lock)

static void set_changed(struct pool *pool, struct slot *slot, bool changed)
{
	if (changed && !slot->changed)
		LIST_INSERT_HEAD(&pool->changed, slot, on_changed);
	if (!changed && slot->changed)
		LIST_REMOVE(slot, on_changed);
	slot->changed = changed;
}

static void set_shelf(struct pool *pool, struct slot *slot, enum shelf shelf)
{
	pool->counts[slot->shelf] -= slot->size;
	pool->counts[shelf] += slot->size;
	slot->shelf = shelf;
	if (shelf == SHELF_SPARE)
		set_changed(pool, slot, false);
}

static void unname(struct pool *pool, struct slot *slot)
{
	if (slot->named)
		table_remove(&pool->blocks, &slot->id, KEY_SIZE);
	slot->named = false;
	set_shelf(pool, slot, SHELF_SPARE);
}

static void unshelve(struct pool *pool, struct slot *slot)
{
	TAILQ_REMOVE(&pool->shelves[slot->shelf], slot, on_shelf);
	pool->idle_spares -= slot->shelf == SHELF_SPARE;
}

static void doom(struct visit *visit, struct slot *slot)
{
	unname(visit->pool, slot);
	visit->pool->counts[SHELF_SPARE] -= slot->size;
	LIST_REMOVE(slot, on_all);
	TAILQ_INSERT_TAIL(&visit->doomed, slot, on_shelf);
}

static void shelve(struct visit *visit, struct slot *slot)
{
	struct pool *pool = visit->pool;

	if (slot->shelf == SHELF_SPARE && slot->size != SLOT_SIZE) {
		doom(visit, slot);
		return;
	}
	if (slot->shelf == SHELF_SPARE) {
		unname(pool, slot);
		pool->idle_spares++;
	}
	slot->used_at = now_ns();
	TAILQ_INSERT_TAIL(&pool->shelves[slot->shelf], slot, on_shelf);
	/* The longest idle goes, or spares on a node that nobody asks for would stay for ever. */
	if (pool->idle_spares > pool->max_spares) {
		slot = TAILQ_FIRST(&pool->shelves[SHELF_SPARE]);
		unshelve(pool, slot);
		doom(visit, slot);
	}
}

static void recycle(struct visit *visit, struct slot *slot)
{
	unshelve(visit->pool, slot);
	unname(visit->pool, slot);
	shelve(visit, slot);
}

static void enforce_limit(struct visit *visit)
{
	struct pool *pool = visit->pool;
	const uint64_t *counts = pool->counts;

	while (counts[SHELF_PASSING] + counts[SHELF_STABLE] + counts[SHELF_HELD] > pool->limit) {
		/* Passing blocks that are in use will be idle soon, and must go first. */
		bool passing = counts[SHELF_STABLE] + counts[SHELF_HELD] <= pool->limit;
		struct slot *victim =
			TAILQ_FIRST(&pool->shelves[passing ? SHELF_PASSING : SHELF_STABLE]);

		if (!victim)
			break;
		recycle(visit, victim);
	}
}

struct pool *pool_new(uint64_t limit, unsigned spares)
{
	struct pool *pool = calloc(1, sizeof(*pool));

	if (!pool)
		return NULL;
	pthread_mutex_init(&pool->lock, NULL);
	pthread_mutex_init(&pool->slabs.lock, NULL);
	pthread_mutex_init(&pool->pins.lock, NULL);
	pthread_cond_init(&pool->filled, NULL);
	pool->limit = round_down(limit, SLOT_SIZE);
	pool->max_spares = spares;
	for (int i = 0; i < SHELF_COUNT; i++)
		TAILQ_INIT(&pool->shelves[i]);
	return pool;
}

void pool_free(struct pool *pool)
{
	if (!pool)
		return;
	pins_clear(&pool->pins);
	slabs_free(&pool->slabs);
	table_free(&pool->blocks);
	free(pool);
}

static void use(struct pool *pool, struct slot *slot)
{
	if (slot->users++ == 0) {
		unshelve(pool, slot);
		pool->in_use++;
	}
}

/* The spare used last is the likeliest to be pinned and in the processor's cache. */
static struct slot *take_spare(struct pool *pool, int node)
{
	struct slot *slot;

	LOCKED(&pool->lock);
	TAILQ_FOREACH_REVERSE(slot, &pool->shelves[SHELF_SPARE], slots, on_shelf)
		if (node < 0 || slot->node == node)
			break;
	if (slot)
		use(pool, slot);
	return slot;
}

static struct slot *take_new(struct pool *pool, int node, uint64_t size, uint64_t needed)
{
	struct slot *slot = slot_new(&pool->slabs, node, size, needed);

	if (slot) {
		LOCKED(&pool->lock);
		slot->users = 1;
		pool->in_use++;
		pool->counts[SHELF_SPARE] += size;
		LIST_INSERT_HEAD(&pool->all, slot, on_all);
	}
	return slot;
}

struct slot *pool_borrow(struct pool *pool, int node, uint64_t needed)
{
	node = node < MAX_NODES ? node : -1;
	return take_spare(pool, node) ?: take_new(pool, node, SLOT_SIZE, needed);
}

struct slot *pool_borrow_sized(struct pool *pool, int node, uint64_t size)
{
	return take_new(pool, node, round_up(size, FRAME_SIZE), 0);
}

void pool_release(struct pool *pool, struct slot *slot)
{
	if (!slot)
		return;
	VISIT(visit, pool);
	if (--slot->users)
		return;
	pool->in_use--;
	shelve(&visit, slot);
	enforce_limit(&visit);
}

static struct slot *find(struct pool *pool, const struct block_id *id)
{
	struct slot *slot = table_get(&pool->blocks, id, KEY_SIZE);

	if (slot) {
		use(pool, slot);
		if (slot->shelf != SHELF_HELD)
			slot->id.owner = id->owner;
	}
	return slot;
}

struct slot *pool_find(struct pool *pool, const struct block_id *id, struct pages *valid)
{
	LOCKED(&pool->lock);
	struct slot *slot = find(pool, id);

	if (slot)
		*valid = slot->valid;
	return slot;
}

static void name(struct pool *pool, struct slot *slot, const struct block_id *id)
{
	slot->id = *id;
	slot->valid = (struct pages){ 0 };
	for (size_t f = 0; f < SLOT_FRAMES; f++)
		atomic_store_explicit(&slot->dtypes[f], 0, memory_order_relaxed);
	/* Without memory for the table, the block is merely not shared. */
	slot->named = !table_put(&pool->blocks, &slot->id, KEY_SIZE, slot);
}

/* Takes the block's slot. If it has none, `fresh` becomes that, unless it is NULL. */
static struct slot *claim(struct pool *pool, const struct block_id *id, struct slot *fresh,
			  struct pages *pages, struct pages *valid)
{
	LOCKED(&pool->lock);
	struct slot *slot = find(pool, id);

	if (!slot && !fresh)
		return NULL;
	if (!slot)
		name(pool, slot = fresh, id);
	for (;;) {
		pages_subtract(pages, &slot->valid);
		if (!pages_bytes(pages))
			return slot;
		if (!slot->filling)
			break;
		pthread_cond_wait(&pool->filled, &pool->lock);
	}
	slot->filling = true;
	*valid = slot->valid;
	return slot;
}

struct slot *pool_take_block(struct pool *pool, const struct block_id *id, int node,
			     struct pages *pages, struct pages *valid)
{
	struct slot *slot = claim(pool, id, NULL, pages, valid), *fresh;

	if (slot)
		return slot;
	fresh = pool_borrow(pool, node, pages_end(pages));
	slot = claim(pool, id, fresh, pages, valid);
	if (slot != fresh)
		pool_release(pool, fresh);
	return slot;
}

void pool_filled(struct pool *pool, struct slot *slot, const struct pages *filled)
{
	LOCKED(&pool->lock);
	if (filled)
		pages_unite(&slot->valid, filled);
	slot->filling = false;
	if (slot->users > 1)
		pthread_cond_broadcast(&pool->filled);
}

static enum shelf make_room(struct visit *visit, uint64_t owner)
{
	struct pool *pool = visit->pool;
	struct slot *oldest = TAILQ_FIRST(&pool->shelves[SHELF_STABLE]);

	if (pool->counts[SHELF_STABLE] + pool->counts[SHELF_HELD] <
	    pool->limit - round_up(pool->limit / POOL_PASSING_SHARE, SLOT_SIZE))
		return SHELF_STABLE;
	if (!oldest || oldest->id.owner == owner ||
	    pool->counts[SHELF_STABLE] + pool->counts[SHELF_HELD] + pool->counts[SHELF_PASSING] <
		    pool->limit)
		return SHELF_PASSING;
	recycle(visit, oldest);
	return SHELF_STABLE;
}

static int keep_slot(struct visit *visit, struct slot *slot, enum keep keep)
{
	struct pool *pool = visit->pool;

	if (keep == KEEP_HELD && slot->shelf != SHELF_HELD) {
		if (pool->counts[SHELF_HELD] + slot->size > pool->limit || !slot->named)
			return -ENOSPC;
		set_shelf(pool, slot, SHELF_HELD);
	} else if (keep == KEEP_CACHED && slot->shelf == SHELF_SPARE && slot->named &&
		   pool->limit) {
		set_shelf(pool, slot, make_room(visit, slot->id.owner));
	}
	enforce_limit(visit);
	return 0;
}

int pool_keep(struct pool *pool, struct slot *slot, enum keep keep)
{
	VISIT(visit, pool);
	TRY(keep_slot(&visit, slot, keep));
	/* What is held has been coded already, if it can be. */
	if (keep == KEEP_CACHED && slot->shelf != SHELF_SPARE)
		set_changed(pool, slot, true);
	return 0;
}

bool pool_next_changed(struct pool *pool, struct block_id *id)
{
	LOCKED(&pool->lock);
	struct slot *slot = LIST_FIRST(&pool->changed);

	if (slot && id) {
		*id = slot->id;
		set_changed(pool, slot, false);
	}
	return slot;
}

static bool lies_within(const struct slot *slot, const struct pages *pages)
{
	struct pages rest = slot->valid;

	pages_subtract(&rest, pages);
	return !slot->filling && !pages_bytes(&rest);
}

static uint64_t held_size(const struct slot *slot)
{
	return slot && slot->shelf == SHELF_HELD ? slot->size : 0;
}

int pool_replace(struct pool *pool, struct slot *block, struct slot *coded,
		 const struct pages *valid, enum keep keep)
{
	VISIT(visit, pool);
	struct block_id id = block_id_coded(block->id);
	struct slot *old = table_get(&pool->blocks, &id, KEY_SIZE);
	uint64_t freed = held_size(block) + held_size(old);

	/* Meanwhile, either may have grown, or the block may have been evicted. */
	if (!lies_within(block, valid) || (old && !lies_within(old, valid)) ||
	    (!keep && block->shelf == SHELF_SPARE))
		return 0;
	keep = freed ? KEEP_HELD : MAX(keep, KEEP_CACHED);
	if (keep == KEEP_HELD && pool->counts[SHELF_HELD] - freed + coded->size > pool->limit)
		return -ENOSPC;
	if (held_size(old))
		id.owner = old->id.owner;
	if (old && old->users)
		unname(pool, old);
	else if (old)
		recycle(&visit, old);
	name(pool, coded, &id);
	if (!coded->named)
		return 0;
	coded->valid = *valid;
	set_shelf(pool, block, SHELF_SPARE);
	TRY(keep_slot(&visit, coded, keep));
	return 1;
}

bool pool_has_block(struct pool *pool, const struct block_id *id)
{
	LOCKED(&pool->lock);
	return table_get(&pool->blocks, id, KEY_SIZE);
}

bool pool_pin(struct pool *pool, struct slot *slot, struct gpu *gpu)
{
	return pins_add(&pool->pins, slot, gpu);
}

void pool_unpin_all(struct pool *pool)
{
	pins_clear(&pool->pins);
}

static bool is_cached_for(const struct slot *slot, uint64_t owner)
{
	return slot->shelf != SHELF_SPARE && (!owner || slot->id.owner == owner);
}

void pool_evict(struct pool *pool, uint64_t owner)
{
	VISIT(visit, pool);
	for (struct slot *slot = LIST_FIRST(&pool->all), *next; slot; slot = next) {
		next = LIST_NEXT(slot, on_all);
		if (!is_cached_for(slot, owner))
			continue;
		if (slot->users) {
			set_shelf(pool, slot, SHELF_SPARE);
		} else {
			unshelve(pool, slot);
			doom(&visit, slot);
		}
	}
}

void pool_shrink(struct pool *pool, uint64_t idle_since, uint64_t bytes)
{
	VISIT(visit, pool);
	for (int shelf = SHELF_SPARE; shelf < SHELF_HELD; shelf++) {
		struct slot *slot;

		while ((slot = TAILQ_FIRST(&pool->shelves[shelf])) &&
		       (bytes || slot->used_at < idle_since)) {
			unshelve(pool, slot);
			doom(&visit, slot);
			bytes -= MIN(bytes, slot->size);
		}
	}
}

struct pool_status pool_status(struct pool *pool, uint64_t owner)
{
	LOCKED(&pool->lock);
	const uint64_t *counts = pool->counts;
	uint64_t cached = counts[SHELF_PASSING] + counts[SHELF_STABLE] + counts[SHELF_HELD];
	struct pool_status status = {
		.limit = pool->limit,
		.cached = owner ? 0 : cached,
		.held = owner ? 0 : counts[SHELF_HELD],
		.mapped = cached + counts[SHELF_SPARE],
		.pinned = pool->pins.bytes,
		.slots_in_use = pool->in_use,
	};

	for (struct slot *slot = owner ? LIST_FIRST(&pool->all) : NULL; slot;
	     slot = LIST_NEXT(slot, on_all)) {
		if (is_cached_for(slot, owner)) {
			status.cached += slot->size;
			status.held += held_size(slot);
		}
	}
	return status;
}
