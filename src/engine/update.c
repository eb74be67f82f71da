#include "engine/update.h"

#include "codec/differ.h"
#include "engine/chain.h"
#include "plan/plan.h"
#include "sink/host.h"
#include "sink/kernel.h"

/* A share of the work takes about one request to storage. */
#define SHARE_UNITS 16U
#define SHARE_FRAMES (SHARE_UNITS * SLOT_FRAMES)
#define FETCH_SIZE MIB
#define KEPT_SLOTS 256U

/* Units that follow one another in one store. */
struct share {
	struct unit first;
	unsigned units;
	bool uses_gpu;
	/* Once it is fetched. */
	size_t count;
	uint64_t *numbers;
	struct frame *frames;
	struct gpu_delivery *table;
	unsigned capacity;
};

struct update {
	struct transfer transfer;
	uint64_t since;
	struct request *requests;
	size_t *indexes; /* that they have for the caller */
	const bool *taken;
	struct plan plan;
	ARRAY(struct share) shares;
	pthread_mutex_t lock; /* over the hold */
	struct hold *hold;
};

static void hold_trim(struct hold *hold, struct pool *pool, size_t count)
{
	while (hold->slots.count > count)
		pool_release(pool, hold->slots.items[--hold->slots.count]);
	hold->used = 0;
}

void hold_free(struct hold *hold, struct pool *pool)
{
	hold_trim(hold, pool, 0);
	free(hold->slots.items);
}

/* At most SLOT_SIZE bytes, aligned to IO_ALIGN. NULL when out of memory. */
static uint8_t *hold_take(struct update *update, uint64_t size)
{
	struct hold *hold = update->hold;

	LOCKED(&update->lock);
	size = round_up(size, IO_ALIGN);
	if (!hold->used || hold->filled + size > SLOT_SIZE) {
		if (hold->used == hold->slots.count) {
			struct slot **slot = ARRAY_PUSH(&hold->slots);

			if (slot && !(*slot = pool_borrow(update->transfer.engine->pool, -1, 0)))
				hold->slots.count--;
		}
		if (hold->used == hold->slots.count)
			return NULL;
		hold->used++;
		hold->filled = 0;
	}
	hold->filled += size;
	return slot_data(hold->slots.items[hold->used - 1]) + hold->filled - size;
}

void update_free(struct update *update)
{
	if (!update)
		return;
	for (size_t i = 0; i < update->shares.count; i++) {
		free(update->shares.items[i].numbers);
		free(update->shares.items[i].frames);
	}
	hold_trim(update->hold, update->transfer.engine->pool, KEPT_SLOTS);
	plan_free(&update->plan);
	free(update->shares.items);
	free(update->requests);
	free(update->indexes);
	free(update);
}

/* ---- Which requests it takes ---- */

struct cost {
	uint64_t room, frames; /* that it would hold, and that it meets */
	bool is_impossible;
};

static int add_cost(const struct update *update, const struct piece *piece, struct cost *cost,
		    struct ckptfs_error *err)
{
	struct copy copy;

	memcpy(&copy, piece->copy, piece->copy_size);
	cost->is_impossible |=
		!copy_has_aligned_source(&copy) ||
		(update->plan.requests[piece->request].gpu && !kernel_can_copy(&copy));
	for (uint64_t number = piece->first / FRAME_SIZE;
	     number <= piece->last / FRAME_SIZE && !cost->is_impossible; number++) {
		struct trace trace;

		TRY(chain_trace(piece->store->state, number, update->since, &trace, err));
		cost->is_impossible = trace.footing == ON_TENSORS;
		cost->room += trace_room(&trace);
		cost->frames++;
	}
	return 0;
}

/* Leaves out what is mostly stored whole, such as optimizer state, which a load streams instead. */
static int choose_requests(struct update *update, const struct transfer *given, bool *taken,
			   struct ckptfs_error *err)
{
	AUTO_FREE struct cost *costs = calloc(given->count + 1, sizeof(*costs));
	uint64_t allowance = engine_available_memory(given->engine) / 2;

	if (!costs)
		return error_no_memory(err);
	TRY(plan_build(&update->plan, given->catalog, given->requests, given->count, err));
	for (size_t i = 0; i < update->plan.pieces.count; i++) {
		const struct piece *piece = &update->plan.pieces.items[i];

		TRY(add_cost(update, piece, &costs[piece->request], err));
	}
	for (size_t i = 0; i < given->count; i++) {
		taken[i] = !costs[i].is_impossible && costs[i].room <= allowance &&
			   costs[i].room <= costs[i].frames * (FRAME_SIZE / 2);
		if (!taken[i])
			continue;
		allowance -= costs[i].room;
		update->indexes[update->transfer.count] = i;
		update->requests[update->transfer.count++] = given->requests[i];
	}
	plan_free(&update->plan);
	return plan_build(&update->plan, given->catalog, update->requests, update->transfer.count,
			  err);
}

/* ---- Fetching ---- */

static int make_shares(struct update *update, struct ckptfs_error *err)
{
	struct share *share = NULL;

	for (struct unit unit = { 0 }; plan_next_unit(&update->plan, &unit); share->units++) {
		if (share && share->units < SHARE_UNITS && share->first.store == unit.store)
			continue;
		share = ARRAY_PUSH(&update->shares);
		if (!share)
			return error_no_memory(err);
		share->first = unit;
	}
	return 0;
}

struct survey {
	struct share *share;
	struct pages pages;
	uint8_t widths[SLOT_FRAMES]; /* of the values in each frame, ORed together */
};

static int survey_copy(void *arg, const struct request *request, struct copy *copy)
{
	struct survey *survey = arg;
	uint64_t last = copy->from + copy_source_span(copy);

	copy_mark_pages(copy, &survey->pages);
	for (uint64_t f = copy->from / FRAME_SIZE; f <= last / FRAME_SIZE; f++)
		survey->widths[f] |= changes_width_of(copy->how.stored);
	survey->share->uses_gpu |= request->gpu != NULL;
	return 0;
}

struct wanted {
	struct trace traces[SHARE_FRAMES];
	uint8_t widths[SHARE_FRAMES];
};

static int trace_share(const struct update *update, struct share *share, struct wanted *wanted,
		       struct ckptfs_error *err)
{
	struct unit unit = share->first;

	for (unsigned i = 0; i < share->units; i++, plan_next_unit(&update->plan, &unit)) {
		uint64_t base = unit.block * BLOCK_SIZE_BYTES;
		struct survey survey = { .share = share };

		unit_copies(&update->plan, &unit, base, BLOCK_SIZE_BYTES, survey_copy, &survey);
		for (unsigned f = 0; f < SLOT_FRAMES; f++) {
			if (!pages_in_frame(&survey.pages, f))
				continue;
			wanted->widths[share->count] = survey.widths[f];
			TRY(chain_trace(unit.store->state, base / FRAME_SIZE + f, update->since,
					&wanted->traces[share->count++], err));
		}
	}
	return 0;
}

static int read_share(struct update *update, struct share *share, const struct wanted *wanted,
		      struct io *io, struct ckptfs_error *err)
{
	const struct pack *pack = share->first.store->state;
	const struct chain_reader reader = { transfer_run, &update->transfer, io, NULL };

	for (size_t first = 0, end = 0; first < share->count; first = end) {
		uint64_t size = 0;
		uint8_t *room;

		while (end < share->count && size < FETCH_SIZE)
			size += trace_room(&wanted->traces[end++]);
		room = hold_take(update, size);
		if (!room)
			return error_no_memory(err);
		TRY(chain_fetch(&reader, pack, wanted->traces + first, end - first, room,
				share->frames + first, err));
	}
	for (size_t i = 0; i < share->count; i++) {
		const struct frame *frame = &share->frames[i];

		share->numbers[i] = wanted->traces[i].number;
		/* A sink may take a tensor's values one at a time. */
		if (!frame->length && frame->changes &&
		    frame_changes_width(frame) > (wanted->widths[i] & -wanted->widths[i]))
			return pack_damaged(pack, share->numbers[i],
					    "has changes wider than its values", err);
	}
	return 0;
}

static int fetch_share(void *arg, size_t index, struct ckptfs_error *err)
{
	struct update *update = arg;
	const struct transfer *transfer = &update->transfer;
	struct share *share = &update->shares.items[index];
	struct tally tally = { 0 };
	struct wanted wanted = { 0 };
	struct io *io;
	int rc;

	WATCHING(transfer->progress);
	TRY(trace_share(update, share, &wanted, err));
	share->numbers = calloc(share->count + 1, sizeof(*share->numbers));
	share->frames = calloc(share->count + 1, sizeof(*share->frames));
	if (share->uses_gpu) {
		share->capacity = share->count / KERNEL_FRAMES + 2;
		share->table = (void *)hold_take(update, share->capacity * sizeof(*share->table));
	}
	if (!share->numbers || !share->frames || (share->uses_gpu && !share->table) ||
	    !(io = engine_take_io(transfer->engine, transfer->catalog, &tally)))
		return error_no_memory(err);
	rc = read_share(update, share, &wanted, io, err);
	rc = io_check(io, err) ?: rc;
	engine_return_io(transfer->engine, io);
	transfer_count(transfer, &tally);
	return rc;
}

/* A slot is pinned for every device at once. */
static bool pin_hold(const struct update *update)
{
	struct gpu *gpu = NULL;

	for (size_t i = 0; i < update->transfer.count && !gpu; i++)
		gpu = update->requests[i].gpu;
	for (size_t i = 0; gpu && i < update->hold->used; i++)
		if (!pool_pin(update->transfer.engine->pool, update->hold->slots.items[i], gpu))
			return false;
	return true;
}

int update_fetch(const struct transfer *transfer, uint64_t since, struct hold *hold, bool *taken,
		 struct update **out, struct ckptfs_error *err)
{
	CLEANUP(update_freep) struct update *update = calloc(1, sizeof(*update));
	struct engine *engine = transfer->engine;

	if (!update)
		return error_no_memory(err);
	*update = (struct update){ .transfer = *transfer,
				   .since = since,
				   .requests = calloc(transfer->count + 1, sizeof(struct request)),
				   .indexes = calloc(transfer->count + 1, sizeof(size_t)),
				   .lock = PTHREAD_MUTEX_INITIALIZER,
				   .hold = hold };
	update->transfer.count = 0;
	if (!update->requests || !update->indexes)
		return error_no_memory(err);
	TRY(choose_requests(update, transfer, taken, err));
	TRY(make_shares(update, err));
	TRY(workers_for(engine->workers, update->shares.count,
			engine_width(engine, transfer->catalog), fetch_share, update,
			transfer->progress, err));
	if (pin_hold(update))
		*out = TAKE(update);
	else
		memset(taken, 0, transfer->count * sizeof(*taken));
	return 0;
}

/* ---- Applying ---- */

struct applying {
	const struct update *update;
	const struct frame *frame;
	struct gpu *gpu;
	struct gpu_queue *queue;
	struct launch whole, added;
	struct host_frame decoded;
	struct ckptfs_error *err;
};

static int finish_launches(struct applying *applying)
{
	int rc;

	if (!applying->queue)
		return 0;
	rc = kernel_flush(&applying->whole, applying->queue, applying->err);
	if (rc == 0)
		rc = kernel_flush(&applying->added, applying->queue, applying->err);
	gpu_queue_return(TAKE(applying->queue));
	return rc;
}

/* Puts the destination's cells where the frame has them, changes them there, and puts them back. */
static void add_on_host(struct applying *applying, struct copy *copy)
{
	const struct frame *frame = applying->frame;
	uint8_t *values = applying->decoded.data;
	struct copy back;

	if (host_is_whole_frame(copy)) {
		changes_apply(frame->changes, frame->changes_length, as_pointer(copy->to));
		return;
	}
	applying->decoded.frame = NULL;
	copy->from += (uintptr_t)values;
	copy_assign(&back, copy);
	back.from = copy->to;
	back.to = copy->from;
	for (int d = 0; d < copy->ndim; d++)
		back.dims[d] = (struct copy_dim){ copy->dims[d].count, copy->dims[d].to,
						  copy->dims[d].from };
	host_copy(&back);
	changes_apply(frame->changes, frame->changes_length, values);
	host_copy(copy);
}

static int apply_copy(void *arg, const struct request *request, struct copy *copy)
{
	struct applying *applying = arg;
	const struct update *update = applying->update;
	const struct frame *frame = applying->frame;

	if (!update->taken[update->indexes[request - update->requests]])
		return 0;
	if (!request->gpu) {
		if (frame->length)
			host_decode(&applying->decoded, frame, copy);
		else
			add_on_host(applying, copy);
		return 0;
	}
	if (request->gpu != applying->gpu) {
		TRY(finish_launches(applying));
		TRY(gpu_queue_take(request->gpu, &applying->queue, applying->err));
		applying->gpu = request->gpu;
	}
	return kernel_copy(frame->length ? &applying->whole : &applying->added, applying->queue,
			   frame, copy, applying->err);
}

/* A frame of changes without any is just its head. */
static bool changes_nothing(const struct frame *frame)
{
	for (uint32_t at = 0; at < frame->changes_length; at += sizeof(struct changes_head))
		if (((const struct changes_head *)(frame->changes + at))->count)
			return false;
	return !frame->length;
}

static int apply_share(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct update *update = arg;
	const struct share *share = &update->shares.items[index];
	struct applying applying = { .update = update,
				     .added = { .table = share->table,
						.capacity = share->capacity },
				     .err = err };
	struct unit unit = share->first;
	int rc = 0;

	for (size_t i = 0; i < share->count && rc == 0; i++) {
		uint64_t base = share->numbers[i] * FRAME_SIZE;

		while (unit.block < base / BLOCK_SIZE_BYTES)
			plan_next_unit(&update->plan, &unit);
		applying.frame = &share->frames[i];
		if (!changes_nothing(applying.frame))
			rc = unit_copies(&update->plan, &unit, base, FRAME_SIZE, apply_copy,
					 &applying);
	}
	if (rc == 0)
		return finish_launches(&applying);
	gpu_queue_return(applying.queue);
	return rc;
}

int update_apply(struct update *update, const bool *taken, struct ckptfs_error *err)
{
	struct engine *engine = update->transfer.engine;

	update->taken = taken;
	return workers_for(engine->workers, update->shares.count, engine->cpus, apply_share, update,
			   NULL, err);
}
