/*
 * A GPU codes frames into its own memory, and a copy engine fetches them. A kernel that wrote to
 * the host itself would hold the multiprocessors while the link works, and training needs them.
 */
#include "write/capture.h"

#include "gpu/kernels.h"

#define ROW_ALIGN 256 /* of what a copy engine writes */

struct capture {
	struct capturer *by;
	struct tray *tray;
	uint64_t begin; /* in the address space */
	struct frame *frames;
	uint32_t *lengths;
	/* The frames that the GPU is yet to code: their places in the batch, and their pieces. */
	struct gpu_encoding encoding;
	unsigned waiting, numbers[BATCH_FRAMES];
	const struct piece *pieces[BATCH_FRAMES];
};

void capturer_free(struct capturer *capturer)
{
	gpu_queue_return(TAKE(capturer->queue));
	capturer->gpu = NULL;
}

static uint8_t *take_room(struct tray *tray, uint64_t size)
{
	uint8_t *room = tray->data + tray->used;

	tray->used += round_up(size, ROW_ALIGN);
	return room;
}

/* The frames of one piece have nearly one length, so they cross as rows of the longest. */
static int fetch_coded(struct capture *capture, unsigned first, unsigned stop,
		       struct ckptfs_error *err)
{
	struct gpu_rows rows = { .from = capture->encoding.frames[first].to,
				 .height = stop - first,
				 .from_pitch = FRAME_SIZE };
	uint8_t *room;

	for (unsigned i = first; i < stop; i++)
		rows.width = MAX(rows.width, capture->lengths[i] ?: FRAME_SIZE);
	rows.width = rows.to_pitch = round_up(rows.width, ROW_ALIGN);
	room = take_room(capture->tray, rows.width * rows.height);
	rows.to = (uintptr_t)room;
	for (unsigned i = first; i < stop; i++, room += rows.to_pitch)
		capture->frames[capture->numbers[i]] =
			(struct frame){ room, capture->lengths[i] ?: FRAME_SIZE,
					.coded = capture->lengths[i] };
	return gpu_queue_copy(capture->by->queue, GPU_DOWNLOAD, &rows, err);
}

static int finish_gpu(struct capture *capture, struct ckptfs_error *err)
{
	struct gpu_queue *queue = capture->by->queue;
	unsigned count = capture->waiting;

	capture->waiting = 0;
	if (count) {
		TRY(gpu_queue_encode(queue, &capture->encoding, count, err));
		TRY(gpu_queue_wait(queue, err));
	}
	for (unsigned first = 0, stop = 0; first < count; first = stop) {
		while (stop < count && capture->pieces[stop] == capture->pieces[first])
			stop++;
		TRY(fetch_coded(capture, first, stop, err));
	}
	return queue ? gpu_queue_wait(queue, err) : 0;
}

static int aim(struct capture *capture, struct gpu *gpu, struct ckptfs_error *err)
{
	struct capturer *by = capture->by;

	if (by->gpu == gpu)
		return 0;
	TRY(finish_gpu(capture, err));
	capturer_free(by);
	TRY(gpu_queue_take(gpu, &by->queue, err));
	by->gpu = gpu;
	by->scratch = staging_scratch(by->staging, gpu, CAPTURE_SCRATCH);
	return 0;
}

static uint64_t address_at(const struct capture *capture, const struct piece *piece, uint64_t at)
{
	return (uintptr_t)piece->origin.data + (capture->begin + at - piece->offset);
}

/* Gives a frame its room if it has none, and says where the byte at `at` goes. */
static uint8_t *place_raw(struct capture *capture, uint64_t at, uint64_t end)
{
	struct frame *frame = &capture->frames[at / FRAME_SIZE];

	if (!frame->data) {
		uint8_t *room = take_room(capture->tray, FRAME_SIZE);

		if (at % FRAME_SIZE || end - at < FRAME_SIZE)
			memset(room, 0, FRAME_SIZE);
		*frame = (struct frame){ room, FRAME_SIZE, .coded = false };
	}
	return (uint8_t *)frame->data + at % FRAME_SIZE;
}

static int copy_run(struct capture *capture, const struct piece *piece, uint8_t *to, uint64_t at,
		    uint64_t length, struct ckptfs_error *err)
{
	const struct gpu_rows rows = { .to = (uintptr_t)to,
				       .from = address_at(capture, piece, at),
				       .width = length,
				       .height = 1 };

	if (piece->gpu)
		return gpu_queue_copy(capture->by->queue, GPU_DOWNLOAD, &rows, err);
	memcpy(to, as_pointer(rows.from), length);
	return 0;
}

/* Frames that adjoin in the tray take one copy. */
static int copy_raw(struct capture *capture, const struct piece *piece, uint64_t at, uint64_t end,
		    struct ckptfs_error *err)
{
	while (at < end) {
		uint8_t *to = place_raw(capture, at, end);
		uint64_t stop = round_down(at, FRAME_SIZE) + FRAME_SIZE;

		while (stop < end && place_raw(capture, stop, end) == to + (stop - at))
			stop += FRAME_SIZE;
		TRY(copy_run(capture, piece, to, at, MIN(stop, end) - at, err));
		at = stop;
	}
	return 0;
}

static void queue_coding(struct capture *capture, const struct piece *piece, uint64_t at)
{
	const struct capturer *by = capture->by;
	unsigned i = capture->waiting++;

	capture->numbers[i] = (unsigned)(at / FRAME_SIZE);
	capture->pieces[i] = piece;
	capture->encoding.frames[i] =
		(struct gpu_source){ address_at(capture, piece, at),
				     by->scratch + by->seat * BATCH_SIZE + (uint64_t)i * FRAME_SIZE,
				     (uintptr_t)&capture->lengths[i], FRAME_SIZE,
				     rank_format_of(piece->dtype) };
}

static int code_here(struct capture *capture, const struct piece *piece, uint64_t at,
		     struct ckptfs_error *err)
{
	struct tray *tray = capture->tray;
	uint32_t length = rank_encode(rank_format_of(piece->dtype),
				      as_pointer(address_at(capture, piece, at)), FRAME_SIZE,
				      tray->data + tray->used);

	if (!length)
		return copy_raw(capture, piece, at, at + FRAME_SIZE, err);
	capture->frames[at / FRAME_SIZE] =
		(struct frame){ take_room(tray, length), length, .coded = true };
	return 0;
}

/* The frames that a piece fills alone are coded, as the encoder would code them. */
static int capture_piece(struct capture *capture, const struct piece *piece, bool pinned,
			 struct ckptfs_error *err)
{
	uint64_t at = MAX(piece->offset, capture->begin) - capture->begin;
	uint64_t end = MIN(piece->offset + piece->size - capture->begin, BATCH_SIZE);
	uint64_t first = round_up(at, FRAME_SIZE), stop = round_down(end, FRAME_SIZE);

	if (piece->gpu)
		TRY(aim(capture, piece->gpu, err));
	if (first >= stop || !rank_format_of(piece->dtype).width ||
	    address_at(capture, piece, first) % FRAME_ALIGN ||
	    (piece->gpu && !(pinned && capture->by->scratch)))
		return copy_raw(capture, piece, at, end, err);
	TRY(copy_raw(capture, piece, at, first, err));
	for (uint64_t frame = first; frame < stop; frame += FRAME_SIZE) {
		if (piece->gpu)
			queue_coding(capture, piece, frame);
		else
			TRY(code_here(capture, piece, frame, err));
	}
	return copy_raw(capture, piece, stop, end, err);
}

static int capture_pieces(struct capture *capture, struct ckptfs_error *err)
{
	const struct pieces *pieces = capture->by->pieces;
	const struct piece *stop = pieces->items + pieces->count;
	bool asked = false, pinned = false;

	for (const struct piece *piece = pieces_after(pieces, capture->begin);
	     piece < stop && piece->offset < capture->begin + BATCH_SIZE; piece++) {
		if (piece->gpu && !asked) {
			asked = true;
			pinned = tray_pin(capture->tray, piece->gpu);
		}
		if (!piece->origin.tensor)
			TRY(capture_piece(capture, piece, pinned, err));
	}
	return finish_gpu(capture, err);
}

int capture_batch(struct capturer *capturer, size_t batch, struct tray *tray, struct frame *frames,
		  struct ckptfs_error *err)
{
	struct capture capture = { .by = capturer,
				   .tray = tray,
				   .begin = batch * BATCH_SIZE,
				   .frames = frames,
				   .lengths = (uint32_t *)(tray->data + tray->used + BATCH_SIZE) };
	int rc = capture_pieces(&capture, err);

	if (rc < 0)
		capturer_free(capturer);
	return rc;
}
