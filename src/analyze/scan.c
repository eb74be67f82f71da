#include "analyze/scan.h"

#include <limits.h>

#include "base/memory.h"
#include "catalog/chunk_index.h"
#include "engine/locate.h"
#include "store/mapped.h"

#define PIECE_BYTES MIB /* the most, of each side */
#define PIECE_ALIGN 64
#define MIN_MAPPED (64 * KIB) /* a smaller piece is copied sooner than mapped */

/*
 * A round's pieces are all measured before any is merged. Its batches are dealt to lanes, a turn at
 * a time, and each is one transfer for each side.
 */
struct pace {
	size_t round_pieces, batch_pieces;
	uint64_t batch_bytes; /* of each side */
	size_t turn_batches;
	unsigned lanes;		 /* at most */
	unsigned transfer_width; /* 0 for all the threads, which the lanes then share */
};

/* A batch stays in a core's cache, and a turn uses most of each huge page that it maps. */
static const struct pace near_pace = { 4096, 256, PIECE_BYTES, 4, UINT_MAX, 1 };
/* A server wants many large requests at once. One lane asks while the other measures. */
static const struct pace far_pace = { 32768, 32768, 256 * MIB, 1, 2, 0 };

struct batch {
	size_t first, count; /* pieces */
	uint64_t bytes;
};

struct round {
	const struct scan *scan;
	const struct pace *pace;
	int sides;
	unsigned width;
	ARRAY(struct piece) pieces;
	ARRAY(struct batch) batches;
	struct batch largest; /* the most pieces and bytes of any */
	size_t turn_batches;
	_Atomic size_t next_batch;
	char *results;
};

static void round_free(struct round *round)
{
	free(round->pieces.items);
	free(round->batches.items);
	free(round->results);
}

static bool is_ragged(const struct subject *subject)
{
	return tensor_is_ragged(subject->tensors[0]) ||
	       (subject->tensors[1] && tensor_is_ragged(subject->tensors[1]));
}

static unsigned widest_bits(const struct subject *subject)
{
	unsigned bits = 4;

	for (int side = 0; side < 2 && subject->tensors[side]; side++)
		bits = MAX(bits, ckptfs_dtype_bits(subject->tensors[side]->dtype));
	return bits;
}

static uint64_t piece_room(const struct piece *piece)
{
	return round_up(piece->count * widest_bits(piece->subject) / 8, PIECE_ALIGN);
}

/* ---- Reading in place ---- */

/* Whether a chunk has all of a box as one row-major array, and where in its store. */
static bool lies_in_order(const struct tensor *tensor, const struct chunk *chunk,
			  const struct box *box, uint64_t *offset)
{
	const struct layout *layout = chunk->layout;
	int64_t dense[CKPTFS_MAX_DIMS];

	dense_strides(tensor->stored, box->ndim, box->size, dense);
	*offset = layout->offset;
	for (int d = 0; d < box->ndim; d++) {
		int64_t skipped = box->start[d] - chunk->start[d];

		if (skipped < 0 || skipped + box->size[d] > chunk->size[d] ||
		    (box->size[d] > 1 && layout->strides[d] != dense[d]))
			return false;
		*offset += (uint64_t)(skipped * layout->strides[d]);
	}
	return true;
}

/* `*data` is NULL unless the page cache has the piece just as a transfer would deliver it. */
static int find_in_place(struct mapped *mapped, const struct piece *piece, int side,
			 const void **data, struct ckptfs_error *err)
{
	const struct tensor *tensor = piece->subject->tensors[side];
	uint64_t offset, length = dtype_bytes(tensor->dtype, piece->count);
	const struct chunk *chunk;

	*data = NULL;
	if (length < MIN_MAPPED || tensor->dtype != tensor->stored ||
	    dtypes[tensor->dtype].cell_values > 1 || is_ragged(piece->subject))
		return 0;
	chunk = chunk_index_any(tensor, piece->box.start, piece->box.size);
	if (!chunk || chunk->layout->store->codec || chunk->layout->fixups ||
	    !lies_in_order(tensor, chunk, &piece->box, &offset) || offset % sizeof(double))
		return 0;
	return mapped_find(mapped, chunk->layout->store->file, offset, length, data, err);
}

/* ---- Reading and measuring ---- */

/* What a thread holds from one turn to the next. */
struct lane {
	const struct round *round;
	struct mapped mapped[2];
	/* For one batch. */
	struct request *requests;
	const void *(*data)[2];
	uint8_t *copies; /* once a piece has not been found in place */
};

static void lane_free(struct lane *lane)
{
	struct engine *engine = lane->round->scan->engine;

	for (int side = 0; side < 2 && lane->mapped[side].io; side++) {
		mapped_close(&lane->mapped[side]);
		engine_return_io(engine, lane->mapped[side].io);
	}
	free(lane->requests);
	free(lane->data);
	free(lane->copies);
}

static struct request piece_request(const struct piece *piece, int side, const uint8_t *to)
{
	const struct tensor *tensor = piece->subject->tensors[side];
	struct request request = { .tensor = tensor, .address = (uintptr_t)to };

	if (is_ragged(piece->subject)) {
		request.skip = dtype_bytes(tensor->dtype, piece->first);
		request.length = dtype_bytes(tensor->dtype, piece->count);
	} else {
		request.start = piece->box.start;
		request.size = piece->box.size;
	}
	return request;
}

static int read_side(struct lane *lane, const struct batch *batch, int side,
		     struct ckptfs_error *err)
{
	const struct round *round = lane->round;
	const struct scan *scan = round->scan;
	const struct piece *piece = round->pieces.items + batch->first;
	struct transfer transfer = { scan->engine, scan->catalogs[side], lane->requests,
				     .width = round->pace->transfer_width,
				     .progress = scan->progress };
	uint64_t at = (uint64_t)side * batch->bytes;

	for (size_t i = 0; i < batch->count; i++, at += piece_room(piece++)) {
		const void **data = &lane->data[i][side];

		TRY(find_in_place(&lane->mapped[side], piece, side, data, err));
		if (*data && scan->progress)
			scan->progress->done +=
				dtype_bytes(piece->subject->tensors[side]->dtype, piece->count);
		if (*data)
			continue;
		lane->copies = lane->copies ?: alloc_for_io(round->sides * round->largest.bytes);
		if (!lane->copies)
			return error_no_memory(err);
		*data = lane->copies + at;
		lane->requests[transfer.count++] = piece_request(piece, side, *data);
	}
	return transfer.count ? transfer_run(&transfer, err) : 0;
}

static int measure_batch(struct lane *lane, const struct batch *batch, struct ckptfs_error *err)
{
	const struct round *round = lane->round;

	for (int side = 0; side < round->sides; side++)
		TRY(read_side(lane, batch, side, err));
	for (size_t i = batch->first; i < batch->first + batch->count; i++)
		round->scan->measure(&round->pieces.items[i], lane->data[i - batch->first],
				     round->results + i * round->scan->result_size);
	return 0;
}

static int take_turn(struct lane *lane, size_t first, struct ckptfs_error *err)
{
	const struct round *round = lane->round;

	TRY(progress_check(round->scan->progress, err));
	for (size_t i = first; i < MIN(first + round->turn_batches, round->batches.count); i++)
		TRY(measure_batch(lane, &round->batches.items[i], err));
	for (int side = 0; side < round->sides; side++)
		TRY(mapped_release(&lane->mapped[side], err));
	return 0;
}

static int lane_open(struct lane *lane, struct ckptfs_error *err)
{
	const struct round *round = lane->round;

	lane->requests = calloc(round->largest.count, sizeof(*lane->requests));
	lane->data = calloc(round->largest.count, sizeof(*lane->data));
	for (int side = 0; side < round->sides; side++) {
		lane->mapped[side].io =
			engine_take_io(round->scan->engine, round->scan->catalogs[side], NULL);
		if (!lane->mapped[side].io)
			return error_no_memory(err);
	}
	return lane->requests && lane->data ? 0 : error_no_memory(err);
}

static int run_lane(void *arg, size_t index, struct ckptfs_error *err)
{
	struct round *round = arg;
	CLEANUP(lane_free) struct lane lane = { .round = round };
	int rc = lane_open(&lane, err);

	while (rc == 0 && (index = atomic_fetch_add(&round->next_batch, round->turn_batches)) <
				  round->batches.count)
		rc = take_turn(&lane, index, err);
	round->next_batch = round->batches.count; /* after a failure, the others stop too */
	return rc;
}

static int finish_round(struct round *round, struct ckptfs_error *err)
{
	const struct scan *scan = round->scan;
	/* More than the cores where those are few: a near lane has only one read in flight. */
	unsigned lanes = MIN(MIN(round->width, round->pace->lanes), round->batches.count);

	if (!round->pieces.count)
		return 0;
	free(round->results);
	round->results = calloc(round->pieces.count, scan->result_size);
	if (!round->results)
		return error_no_memory(err);
	round->next_batch = 0;
	round->turn_batches = MIN(div_up(round->batches.count, lanes), round->pace->turn_batches);
	TRY(workers_for(scan->engine->workers, lanes, lanes, run_lane, round, scan->progress, err));
	for (size_t i = 0; i < round->pieces.count; i++)
		if (scan->merge(&round->pieces.items[i], round->results + i * scan->result_size))
			return error_no_memory(err);
	round->pieces.count = round->batches.count = 0;
	return 0;
}

static int add_piece(struct round *round, const struct piece *piece, struct ckptfs_error *err)
{
	const struct pace *pace = round->pace;
	uint64_t room = piece_room(piece);
	struct batch *batch =
		round->batches.count ? &round->batches.items[round->batches.count - 1] : NULL;
	struct piece *added = ARRAY_PUSH(&round->pieces);

	if (!batch || batch->count == pace->batch_pieces || batch->bytes + room > pace->batch_bytes)
		batch = ARRAY_PUSH(&round->batches);
	if (!added || !batch)
		return error_no_memory(err);
	*added = *piece;
	if (!batch->count++)
		batch->first = round->pieces.count - 1;
	batch->bytes += room;
	round->largest.count = MAX(round->largest.count, batch->count);
	round->largest.bytes = MAX(round->largest.bytes, batch->bytes);
	return round->pieces.count == pace->round_pieces ? finish_round(round, err) : 0;
}

/* ---- Cutting ---- */

/* The most values in a piece: a whole number of cells of any dtype. */
static uint64_t piece_limit(const struct subject *subject)
{
	return round_down(PIECE_BYTES * 8 / widest_bits(subject), 4);
}

/* Doubles a tile, within its limit, along the dimension that lies closest together in a chunk. */
static bool grow_tile(int64_t *tile, const struct box *box, const struct chunk *chunk,
		      uint64_t limit)
{
	const struct layout *layout = chunk ? chunk->layout : NULL;
	int64_t times = (int64_t)MIN(limit / box_volume(box->ndim, tile), 2);
	int best = -1;

	for (int d = box->ndim - 1; d >= 0; d--)
		if (tile[d] < box->size[d] &&
		    (best < 0 || (layout && layout->strides[d] < layout->strides[best])))
			best = d;
	if (best < 0 || times < 2)
		return false;
	tile[best] = MIN(2 * tile[best], box->size[best]);
	return true;
}

/*
 * A tile follows the order in which values are stored: rows of a transposed chunk would each touch
 * all of its pages. When the two sides' orders differ, it grows along each in turn.
 */
static void choose_tile(const struct subject *subject, const struct chunk *chunk,
			const struct box *box, int64_t *tile)
{
	uint64_t limit = piece_limit(subject);

	for (int d = 0; d < box->ndim; d++)
		tile[d] = d == box->ndim - 1 ? MIN(4, box->size[d]) : 1;
	for (bool grew = true; grew;) {
		grew = false;
		for (int side = 0; side < 2 && subject->tensors[side]; side++)
			grew |= grow_tile(tile, box,
					  chunk ? chunk : subject->tensors[side]->chunks.items,
					  limit);
	}
}

/* Moves `part` to the next tile of `box`; false after the last. */
static bool next_tile(struct box *part, const struct box *box, const int64_t *tile)
{
	for (int d = box->ndim - 1; d >= 0; d--) {
		part->start[d] += tile[d];
		if (part->start[d] < box->start[d] + box->size[d])
			return true;
		part->start[d] = box->start[d];
	}
	return false;
}

static int add_tiles(struct round *round, const struct subject *subject, const struct chunk *chunk,
		     struct ckptfs_error *err)
{
	const struct tensor *tensor = subject->tensors[0];
	struct piece piece = { .subject = subject, .chunk = chunk };
	int64_t tile[CKPTFS_MAX_DIMS] = { 0 };
	struct box box;

	box_set(&box, tensor->ndim, chunk ? chunk->start : NULL,
		chunk ? chunk->size : tensor->shape);
	choose_tile(subject, chunk, &box, tile);
	piece.box = box;
	do {
		for (int d = 0; d < box.ndim; d++)
			piece.box.size[d] =
				MIN(tile[d], box.start[d] + box.size[d] - piece.box.start[d]);
		piece.count = box_volume(box.ndim, piece.box.size);
		TRY(add_piece(round, &piece, err));
	} while (next_tile(&piece.box, &box, tile));
	return 0;
}

/*
 * A pair is cut without regard to chunks, unless a side can only be read front to back. Going by
 * chunks would hide a hole, which the transfer must get to refuse.
 */
static const struct tensor *cut_by_chunks_of(const struct subject *subject)
{
	for (int side = 0; side < 2 && subject->tensors[side]; side++) {
		const struct tensor *tensor = subject->tensors[side];
		const struct layout *layout;

		if (tensor->has_holes)
			return NULL;
		layout = tensor->chunks.items[0].layout;
		if (!subject->tensors[1] ||
		    (layout->store->codec && layout->store->codec->sequential))
			return tensor;
	}
	return NULL;
}

static int add_subject(struct round *round, const struct subject *subject, struct ckptfs_error *err)
{
	const struct tensor *tensor = subject->tensors[0];
	uint64_t volume = box_volume(tensor->ndim, tensor->shape), limit = piece_limit(subject);

	if (!volume)
		return 0;
	if (is_ragged(subject)) {
		for (uint64_t first = 0; first < volume; first += limit)
			TRY(add_piece(round,
				      &(struct piece){ subject, tensor->chunks.items,
						       MIN(limit, volume - first), .first = first },
				      err));
		return 0;
	}
	tensor = cut_by_chunks_of(subject);
	if (!tensor)
		return add_tiles(round, subject, NULL, err);
	for (size_t i = 0; i < tensor->chunks.count; i++)
		TRY(add_tiles(round, subject, &tensor->chunks.items[i], err));
	return 0;
}

/* Finds every chunk's layout in one go, which tells how to cut it. */
static int locate_side(const struct scan *scan, const struct subject *subjects, size_t count,
		       int side, struct ckptfs_error *err)
{
	AUTO_FREE struct request *requests = calloc(count + 1, sizeof(*requests));

	if (!requests)
		return error_no_memory(err);
	for (size_t i = 0; i < count; i++) {
		requests[i].tensor = subjects[i].tensors[side];
		if (scan->progress)
			scan->progress->total += tensor_bytes(requests[i].tensor);
	}
	return locate_chunks(&(struct transfer){ scan->engine, scan->catalogs[side], requests,
						 count, .progress = scan->progress },
			     engine_width(scan->engine, scan->catalogs[side]), err);
}

int scan_run(const struct scan *scan, const struct subject *subjects, size_t count,
	     struct ckptfs_error *err)
{
	CLEANUP(round_free)
	struct round round = { scan, &near_pace, .sides = scan->catalogs[1] ? 2 : 1 };

	for (int side = 0; side < round.sides; side++) {
		round.width = MAX(round.width, engine_width(scan->engine, scan->catalogs[side]));
		if (catalog_is_far(scan->catalogs[side]))
			round.pace = &far_pace;
		TRY(locate_side(scan, subjects, count, side, err));
	}
	for (size_t i = 0; i < count; i++)
		TRY(add_subject(&round, &subjects[i], err));
	return finish_round(&round, err);
}
