#include "engine/locate.h"

#include "catalog/derive.h"
#include "plan/plan.h"
#include "store/backend.h"

#define MAX_BATCH 64
#define MIN_BATCH 8
/*
 * Each keeps a batch in flight, so these are plenty. More would often take a process that uses CUDA
 * past 64 descriptors, and growing its table stalls them for 20 ms.
 */
#define MAX_THREADS 8U
#define MAX_FAR_THREADS 32U

struct locating {
	const struct transfer *transfer;
	struct chunk_refs refs, derived;
	ARRAY(size_t) batch_ends; /* a batch is a range of refs in one file */
};

/* An item whose two ends have been fetched. */
struct fetched_item {
	const struct store *store;
	const struct span *spans;
	size_t count;
};

static int read_item(const struct source *source, void *to, size_t len, uint64_t offset,
		     struct ckptfs_error *err)
{
	const struct fetched_item *item = source->data;

	offset += source->offset;
	for (const struct span *span = item->spans; span < item->spans + item->count; span++) {
		if (offset >= span->offset && offset + len <= span->offset + span->length) {
			memcpy(to, span->data + (offset - span->offset), len);
			return 0;
		}
	}
	TRY(store_peek(item->store, source->io, to, len, offset, err));
	return io_check(source->io, err);
}

/* Appends the spans for an item's ends: one if they are close, else two. */
static size_t add_spans(const struct item *item, struct span *spans, uint8_t **memory)
{
	uint64_t part = MIN(item->length, LOCATE_PREFETCH), end = item->offset + item->length;
	uint64_t bounds[] = { round_down(item->offset, IO_ALIGN),
			      round_up(item->offset + part, IO_ALIGN),
			      round_down(end - part, IO_ALIGN), round_up(end, IO_ALIGN) };
	size_t count = bounds[2] > bounds[1] + IO_ALIGN ? 2 : 1;

	if (count == 1)
		bounds[1] = bounds[3];
	for (size_t i = 0; i < count; i++) {
		spans[i] =
			(struct span){ bounds[2 * i], bounds[2 * i + 1] - bounds[2 * i], *memory };
		*memory += spans[i].length;
	}
	return count;
}

static int locate_refs(const struct catalog *catalog, struct io *io, const struct chunk_ref *refs,
		       size_t count, struct ckptfs_error *err)
{
	const struct file *file = refs->chunk->item.store->file;
	struct fetched_item items[MAX_BATCH];
	struct span spans[2 * MAX_BATCH];
	size_t span_count = 0;
	uint8_t *memory = io_scratch(io);

	if (!memory)
		return error_no_memory(err);
	for (size_t i = 0; i < count; i++) {
		const struct item *item = &refs[i].chunk->item;

		items[i] = (struct fetched_item){ item->store, spans + span_count,
						  add_spans(item, spans + span_count, &memory) };
		span_count += items[i].count;
	}
	TRY(store_read(refs->chunk->item.store, io, spans, span_count, err));
	TRY(io_check(io, err));
	for (size_t i = 0; i < count; i++) {
		struct source source = { file->path, refs[i].chunk->item.length,
					 read_item,  &items[i],
					 io,	     refs[i].chunk->item.offset };
		int rc = catalog->locate(catalog, refs[i].tensor, refs[i].chunk, &source, err);

		TRY(error_in_request(err, rc, refs[i].request));
	}
	return 0;
}

static int locate_batch(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct locating *state = arg;
	const struct transfer *transfer = state->transfer;
	size_t first = index ? state->batch_ends.items[index - 1] : 0;
	struct tally tally = { 0 };
	struct io *io = engine_take_io(transfer->engine, transfer->catalog, &tally);
	int rc;

	if (!io)
		return error_no_memory(err);
	rc = locate_refs(transfer->catalog, io, state->refs.items + first,
			 state->batch_ends.items[index] - first, err);
	engine_return_io(transfer->engine, io);
	transfer_count(transfer, &tally);
	return rc;
}

static int compare_refs(const void *left, const void *right)
{
	const struct chunk *a = ((const struct chunk_ref *)left)->chunk;
	const struct chunk *b = ((const struct chunk_ref *)right)->chunk;

	if (a->item.store != b->item.store)
		return COMPARE((uintptr_t)a->item.store, (uintptr_t)b->item.store);
	if (a->item.offset != b->item.offset)
		return COMPARE(a->item.offset, b->item.offset);
	return COMPARE((uintptr_t)a, (uintptr_t)b);
}

static int make_batches(struct locating *state, unsigned width)
{
	struct chunk_ref *refs = state->refs.items;
	size_t size = MIN(MAX(div_up(state->refs.count, width), MIN_BATCH), MAX_BATCH);
	size_t kept = 0, first = 0;

	qsort(refs, state->refs.count, sizeof(*refs), compare_refs);
	for (size_t i = 0; i < state->refs.count; i++) {
		if (kept && refs[kept - 1].chunk == refs[i].chunk)
			continue;
		if (!kept || kept - first == size ||
		    refs[first].chunk->item.store != refs[i].chunk->item.store) {
			if (!ARRAY_PUSH(&state->batch_ends))
				return -ENOMEM;
			first = kept;
		}
		refs[kept++] = refs[i];
		state->batch_ends.items[state->batch_ends.count - 1] = kept;
	}
	return 0;
}

/* A derived chunk is located through the one that it is cut from. */
static int go_to_sources(struct locating *state)
{
	size_t kept = 0;

	for (size_t i = 0; i < state->refs.count; i++) {
		struct chunk_ref ref = state->refs.items[i];
		const struct derivation *from = ref.chunk->from;

		if (from) {
			if (!ARRAY_PUSH(&state->derived))
				return -ENOMEM;
			state->derived.items[state->derived.count - 1] = ref;
			ref = (struct chunk_ref){ from->tensor, from->chunk, ref.request };
		}
		if (!ref.chunk->layout)
			state->refs.items[kept++] = ref;
	}
	state->refs.count = kept;
	return 0;
}

static void locating_free(struct locating *state)
{
	free(state->refs.items);
	free(state->derived.items);
	free(state->batch_ends.items);
}

static int locate_all(struct locating *state, unsigned width, struct ckptfs_error *err)
{
	const struct file *file = state->refs.items->chunk->item.store->file;

	width = MIN(width, file->backend->is_far ? MAX_FAR_THREADS : MAX_THREADS);
	if (make_batches(state, width))
		return error_no_memory(err);
	return workers_for(state->transfer->engine->workers, state->batch_ends.count, width,
			   locate_batch, state, state->transfer->progress, err);
}

int locate_chunks(const struct transfer *transfer, unsigned width, struct ckptfs_error *err)
{
	CLEANUP(locating_free) struct locating state = { .transfer = transfer };

	if (transfer->catalog->locate)
		TRY(plan_list_unlocated(transfer->requests, transfer->count, &state.refs, err));
	if (go_to_sources(&state))
		return error_no_memory(err);
	if (state.refs.count)
		TRY(locate_all(&state, width, err));
	for (size_t i = 0; i < state.derived.count; i++)
		TRY(chunk_place_derived(state.derived.items[i].tensor, state.derived.items[i].chunk,
					err));
	return 0;
}
