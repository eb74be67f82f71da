#include "sink/kernel.h"

_Static_assert(sizeof(struct gpu_delivery) <= 32764, "what a launch can take");
_Static_assert(KERNEL_MOVES * sizeof(struct gpu_move) <= KERNEL_THREADS * sizeof(word64),
	       "a thread of `update` fetches one word of them");

#define WIDEST_CELL sizeof(struct word128)

static enum move_type type_of(enum ckptfs_dtype dtype)
{
	return dtype == CKPTFS_F32  ? MOVE_F32 :
	       dtype == CKPTFS_BF16 ? MOVE_BF16 :
	       dtype == CKPTFS_F16  ? MOVE_F16 :
				      MOVE_OTHER;
}

static bool can_convert(struct conversion how)
{
	return conversion_is_copy(how) ||
	       (!how.fixups && type_of(how.stored) && type_of(how.shown) && type_of(how.wanted));
}

bool kernel_can_copy(const struct copy *copy)
{
	uint64_t places = copy->to, reach = copy->from_size;

	if (copy->length || !can_convert(copy->how) || !copy_has_aligned_source(copy))
		return false;
	/* A source whose cells repeat could give a frame more of them than a move can count. */
	for (int d = copy->ndim - 1; d >= 0; d--) {
		if (copy->dims[d].from < reach)
			return false;
		reach += (copy->dims[d].count - 1) * copy->dims[d].from;
		places |= copy->dims[d].to;
	}
	return places % copy->to_size == 0;
}

/* Joins the cells of unchanged rows into the widest that stay aligned. */
static void widen_cells(struct copy *copy)
{
	struct copy_dim *row;
	uint64_t places;

	if (!copy->ndim || !conversion_is_copy(copy->how) || !copy_has_rows(copy))
		return;
	row = &copy->dims[copy->ndim - 1];
	places = WIDEST_CELL | copy->from | copy->to | row->count * copy->to_size;
	for (int d = 0; d < copy->ndim - 1; d++)
		places |= copy->dims[d].from | copy->dims[d].to;
	places &= -places;
	*row = (struct copy_dim){ row->count * copy->to_size / places, places, places };
	copy->from_size = copy->to_size = (uint8_t)places;
}

/* Takes the copy's innermost dimensions. */
static struct gpu_move take_move(struct copy *copy)
{
	struct gpu_move move = { .from_size = copy->from_size,
				 .to_size = copy->to_size,
				 .stored = type_of(copy->how.stored),
				 .shown = type_of(copy->how.shown),
				 .wanted = type_of(copy->how.wanted) };

	for (int d = MOVE_DIMS - 1; d >= 0; d--) {
		struct copy_dim dim = copy_take_dim(copy, copy->ndim - 1);

		move.lasts[d] = (uint16_t)(dim.count - 1);
		move.from_strides[d] = (uint16_t)dim.from;
		move.to_strides[d] = dim.to;
	}
	return move;
}

static int send_table(struct launch *launch, struct gpu_queue *queue, struct ckptfs_error *err)
{
	unsigned count = launch->gathered;

	launch->gathered = 0;
	if (count)
		TRY(gpu_queue_update(queue, launch->table, count, err));
	return gpu_queue_wait(queue, err);
}

static int end_delivery(struct launch *launch, struct gpu_queue *queue, struct ckptfs_error *err)
{
	unsigned frames = launch->frames;

	launch->frames = launch->moves = 0;
	if (!frames)
		return 0;
	if (!launch->table)
		return gpu_queue_deliver(queue, &launch->delivery, frames, err);
	memset(launch->delivery.frames + frames, 0,
	       (KERNEL_FRAMES - frames) * sizeof(struct gpu_frame));
	launch->table[launch->gathered++] = launch->delivery;
	return launch->gathered < launch->capacity ? 0 : send_table(launch, queue, err);
}

/* The frame's entry in the launch, which then has room for another move. */
static int find_room(struct launch *launch, struct gpu_queue *queue, const struct frame *frame,
		     struct gpu_frame **out, struct ckptfs_error *err)
{
	struct gpu_frame *frames = launch->delivery.frames;
	bool is_last = launch->frames && frames[launch->frames - 1].data == (uintptr_t)frame->data;

	if (launch->moves == KERNEL_MOVES || (!is_last && launch->frames == KERNEL_FRAMES))
		TRY(end_delivery(launch, queue, err));
	if (!is_last || !launch->frames)
		frames[launch->frames++] =
			(struct gpu_frame){ .data = (uintptr_t)frame->data,
					    .changes = (uintptr_t)frame->changes,
					    .skip = FRAME_SIZE,
					    .changes_length = frame->changes_length,
					    .first_move = launch->moves,
					    .coded = frame->coded };
	*out = &frames[launch->frames - 1];
	return 0;
}

int kernel_copy(struct launch *launch, struct gpu_queue *queue, const struct frame *frame,
		struct copy *copy, struct ckptfs_error *err)
{
	struct copy_walk at = { .from = copy->from, .to = copy->to };
	uint64_t end = copy->from + copy_source_span(copy) + copy->from_size;
	/* Of a raw frame, only what is wanted crosses the link. */
	uint32_t skip = frame->coded ? 0 : round_down(copy->from, FRAME_ALIGN);
	uint32_t length =
		MIN(frame->length, frame->coded ? FRAME_SIZE : round_up(end, FRAME_ALIGN));
	struct gpu_move move;

	copy_simplify(copy, BY_DESTINATION);
	widen_cells(copy);
	move = take_move(copy);
	do {
		struct gpu_frame *entry;

		TRY(find_room(launch, queue, frame, &entry, err));
		move.from = (uint16_t)at.from;
		move.to = at.to;
		launch->delivery.moves[launch->moves++] = move;
		entry->end_move = launch->moves;
		entry->skip = MIN(entry->skip, skip);
		entry->length = MAX(entry->length, length);
	} while (copy_step(copy, &at));
	return 0;
}

int kernel_flush(struct launch *launch, struct gpu_queue *queue, struct ckptfs_error *err)
{
	TRY(end_delivery(launch, queue, err));
	return launch->table ? send_table(launch, queue, err) : 0;
}
