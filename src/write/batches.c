#include "write/batches.h"

#include "base/gate.h"
#include "engine/transfer.h"
#include "gpu/kernels.h"
#include "write/base.h"
#include "write/snapshot.h"

#define MAX_WRITERS 32 /* bounds the memory */

struct run {
	const struct ckptfs_writer *writer;
	struct engine *engine;
	struct progress *progress;
	struct pack_frame *frames;
	struct gate gate;
	/* Batches take their places in order, so that every run gives the same file. */
	pthread_mutex_t lock;
	pthread_cond_t turned;
	size_t turn;
	bool failed;
	uint64_t begin, end; /* in the file */
};

struct batch {
	struct run *run;
	uint64_t begin, size;		  /* in the address space */
	const struct piece *first, *stop; /* those that it overlaps */
	struct slot *slot, *before;	  /* the second has what a delta's base holds */
	uint8_t *data;
	uint64_t bytes, stored; /* of the pieces, and in the file */
	ARRAY(struct request) requests;
	const struct catalog *catalog; /* of the requests */
	struct gpu *gpu;
	struct gpu_queue *queue;
	bool gpu_encodes;
	struct gpu_encoding encoding; /* of the `waiting` frames, not yet queued */
	unsigned waiting;
	uint64_t ranked; /* a bit for each frame that a GPU or a snapshot has coded */
	struct encoder encoder;
};

static void batch_free(struct batch *batch)
{
	if (batch->queue)
		gpu_queue_return(batch->queue);
	if (batch->slot)
		pool_release(batch->run->engine->pool, batch->slot);
	if (batch->before)
		pool_release(batch->run->engine->pool, batch->before);
	free(batch->requests.items);
	encoder_free(&batch->encoder);
}

static uint64_t overlap(const struct piece *piece, uint64_t begin, uint64_t size)
{
	return MIN(piece->offset + piece->size, begin + size) - MAX(piece->offset, begin);
}

static int finish_downloads(struct batch *batch, struct ckptfs_error *err)
{
	int rc = 0;

	if (batch->waiting)
		TRY(gpu_queue_encode(batch->queue, &batch->encoding, batch->waiting, err));
	batch->waiting = 0;
	if (batch->queue) {
		rc = gpu_queue_wait(batch->queue, err);
		gpu_queue_return(TAKE(batch->queue));
	}
	return rc;
}

static int aim(struct batch *batch, struct gpu *gpu, struct ckptfs_error *err)
{
	if (batch->gpu == gpu)
		return 0;
	TRY(finish_downloads(batch, err));
	batch->gpu = gpu;
	batch->gpu_encodes = pool_pin(batch->run->engine->pool, batch->slot, gpu) &&
			     batch->run->writer->compress && gpu_has_kernels(gpu);
	return gpu_queue_take(gpu, &batch->queue, err);
}

/* The rest of the slot takes the lengths of the frames that arrive coded. */
static uint32_t *ranked_length(const struct batch *batch, uint64_t at)
{
	return (uint32_t *)(batch->data + BATCH_SIZE) + at / FRAME_SIZE;
}

static int copy_down(struct batch *batch, uint64_t at, uint64_t from, uint64_t length,
		     struct ckptfs_error *err)
{
	const struct gpu_rows rows = {
		.to = (uintptr_t)batch->data + at, .from = from, .width = length, .height = 1
	};

	return length ? gpu_queue_copy(batch->queue, GPU_DOWNLOAD, &rows, err) : 0;
}

/* The frames that the piece fills alone cross the link coded. */
static int download(struct batch *batch, const struct piece *piece, uint64_t at, uint64_t from,
		    uint64_t length, struct ckptfs_error *err)
{
	struct rank_format format = rank_format_of(piece->dtype);
	uint64_t first = round_up(at, FRAME_SIZE), stop = round_down(at + length, FRAME_SIZE);

	TRY(aim(batch, piece->gpu, err));
	if (!batch->gpu_encodes || !format.width || from % FRAME_ALIGN || first >= stop)
		return copy_down(batch, at, from, length, err);
	for (uint64_t frame = first; frame < stop; frame += FRAME_SIZE) {
		batch->encoding.frames[batch->waiting++] =
			(struct gpu_source){ from + (frame - at), (uintptr_t)batch->data + frame,
					     (uintptr_t)ranked_length(batch, frame), FRAME_SIZE,
					     format };
		batch->ranked |= 1ULL << frame / FRAME_SIZE;
	}
	TRY(copy_down(batch, at, from, first - at, err));
	return copy_down(batch, stop, from + (stop - at), at + length - stop, err);
}

/* A server gets more readers than there are writers, for batches that lie in several files. */
static int read_requests(struct batch *batch, struct ckptfs_error *err)
{
	unsigned readers = engine_width(batch->run->engine, batch->catalog);
	const struct transfer transfer = { .engine = batch->run->engine,
					   .catalog = batch->catalog,
					   .requests = batch->requests.items,
					   .count = batch->requests.count,
					   .width = div_up(readers, MAX_WRITERS) };

	batch->requests.count = 0;
	return transfer.count ? transfer_run(&transfer, err) : 0;
}

/* Copies the batch's share of a piece, or queues that. */
static int fetch(struct batch *batch, const struct piece *piece, uint8_t *to, uint64_t length,
		 struct ckptfs_error *err)
{
	const struct origin *origin = &piece->origin;
	uint64_t skip = MAX(piece->offset, batch->begin) - piece->offset;
	struct request *request;

	if (piece->gpu)
		return download(batch, piece, to - batch->data, (uintptr_t)origin->data + skip,
				length, err);
	if (!origin->tensor) {
		memcpy(to, (const uint8_t *)origin->data + skip, length);
		return 0;
	}
	if (origin->catalog != batch->catalog)
		TRY(read_requests(batch, err));
	batch->catalog = origin->catalog;
	request = ARRAY_PUSH(&batch->requests);
	if (!request)
		return error_no_memory(err);
	*request =
		(struct request){ .tensor = origin->tensor,
				  .start = origin->start,
				  .size = origin->size,
				  .dtype = piece->dtype == origin->tensor->dtype ? 0 : piece->dtype,
				  .skip = skip,
				  .length = length,
				  .address = (uintptr_t)to };
	return 0;
}

/* If a snapshot has `given` what lay in memory, with the gaps, only catalogs are left to read. */
static int fetch_pieces(struct batch *batch, bool given, struct ckptfs_error *err)
{
	uint64_t filled = 0;

	for (const struct piece *piece = batch->first;
	     piece < batch->stop && piece->offset < batch->begin + batch->size; piece++) {
		uint64_t at = MAX(piece->offset, batch->begin) - batch->begin;
		uint64_t length = overlap(piece, batch->begin, batch->size);

		if (!given)
			memset(batch->data + filled, 0, at - filled);
		if (!given || piece->origin.tensor)
			TRY(fetch(batch, piece, batch->data + at, length, err));
		filled = at + length;
		batch->bytes += length;
	}
	if (!given)
		memset(batch->data + filled, 0, batch->size - filled);
	TRY(read_requests(batch, err));
	return finish_downloads(batch, err);
}

static void lay_frames(struct batch *batch, const struct frame *frames)
{
	for (uint64_t at = 0; at < batch->size; at += FRAME_SIZE) {
		const struct frame *frame = &frames[at / FRAME_SIZE];

		if (frame->coded && batch->run->writer->compress) {
			memcpy(batch->data + at, frame->data, frame->length);
			*ranked_length(batch, at) = frame->length;
			batch->ranked |= 1ULL << at / FRAME_SIZE;
		} else if (frame->data) {
			frame_decode(frame, batch->data + at);
		} else {
			memset(batch->data + at, 0, FRAME_SIZE);
		}
	}
}

static int fill(struct batch *batch, struct ckptfs_error *err)
{
	struct snapshot *snapshot = batch->run->writer->snapshot;
	size_t index = batch->begin / BATCH_SIZE;
	const struct frame *frames = snapshot ? snapshot_take(snapshot, index) : NULL;

	if (frames)
		lay_frames(batch, frames);
	TRY(fetch_pieces(batch, frames, err));
	if (snapshot)
		snapshot_done(snapshot, index);
	return 0;
}

/* In a compressed pack, each frame begins with a piece and has only pieces of its dtype. */
static struct draft draft_frame(const struct batch *batch, uint64_t at, uint32_t size)
{
	uint64_t begin = batch->begin + at, end = begin;
	const struct piece *piece = pieces_after(&batch->run->writer->pieces, begin);
	struct draft draft = { .data = batch->data + at, .size = size, .dtype = piece->dtype };

	for (; piece < batch->stop && piece->offset < begin + size; piece++)
		end = piece->offset + piece->size;
	draft.used = MIN(size, round_up(end - begin, FRAME_GRAIN));
	if (batch->ranked >> at / FRAME_SIZE & 1)
		draft.ranked = ranked_length(batch, at);
	return draft;
}

static void pad(struct batch *batch, uint64_t alignment)
{
	uint64_t end = round_up(batch->stored, alignment);

	memset(batch->data + batch->stored, 0, end - batch->stored);
	batch->stored = end;
}

static int fetch_base(struct batch *batch, struct ckptfs_error *err)
{
	struct engine *engine = batch->run->engine;

	batch->before = pool_borrow(engine->pool, -1, batch->size);
	if (!batch->before)
		return error_no_memory(err);
	return base_read(batch->run->writer->base, engine,
			 &(struct span){ batch->begin, batch->size, slot_data(batch->before) },
			 err);
}

/* 0 or -ENOMEM. */
static int compress(struct batch *batch, uint64_t at, struct stored_frame *frame)
{
	const struct ckptfs_writer *writer = batch->run->writer;
	struct draft draft = draft_frame(batch, at, frame->length);
	uint64_t number = (batch->begin + at) / FRAME_SIZE;

	if (writer->recall)
		recall_keep(writer->recall, number, &draft);
	if (!writer->base)
		return encoder_encode(&batch->encoder, &draft, frame);
	return base_encode(writer->base, &batch->encoder, number, slot_data(batch->before) + at,
			   &draft, frame);
}

/* Works in place: no frame grows, so none is overwritten before its turn. */
static int encode(struct batch *batch, struct ckptfs_error *err)
{
	/* Without a table of frames, the address space is the file. */
	if (!batch->run->frames) {
		batch->stored = batch->size;
		pad(batch, batch->run->writer->out.sequential ? 1 : IO_ALIGN);
		return 0;
	}
	for (uint64_t at = 0; at < batch->size; at += FRAME_SIZE) {
		uint64_t number = (batch->begin + at) / FRAME_SIZE;
		struct stored_frame frame = { batch->data + at, MIN(FRAME_SIZE, batch->size - at),
					      PACK_RAW };

		if (batch->run->writer->compress && compress(batch, at, &frame))
			return error_no_memory(err);
		pad(batch, frame.codec == PACK_RAW ? IO_ALIGN : FRAME_ALIGN);
		batch->run->frames[number] =
			(struct pack_frame){ pack_checksum(frame.data, frame.length, number),
					     batch->stored, frame.codec, frame.length - 1 };
		if (frame.data != batch->data + batch->stored)
			memmove(batch->data + batch->stored, frame.data, frame.length);
		batch->stored += frame.length;
	}
	pad(batch, IO_ALIGN);
	return 0;
}

/* False if another batch has failed, which makes this one pointless. */
static bool await_turn(struct run *run, size_t index)
{
	LOCKED(&run->lock);

	while (run->turn != index && !run->failed)
		pthread_cond_wait(&run->turned, &run->lock);
	return !run->failed;
}

static void pass_turn(struct run *run)
{
	LOCKED(&run->lock);

	run->turn++;
	pthread_cond_broadcast(&run->turned);
}

static void give_up(struct run *run)
{
	LOCKED(&run->lock);

	run->failed = true;
	pthread_cond_broadcast(&run->turned);
}

/* A plain batch's place is known beforehand. An output that needs order is written in turn. */
static int store(struct batch *batch, size_t index, struct ckptfs_error *err)
{
	struct run *run = batch->run;
	const struct output *out = &run->writer->out;
	uint64_t offset = run->begin + batch->begin;

	if (run->writer->compress || output_takes_turns(out)) {
		if (!await_turn(run, index))
			return 0;
		offset = run->end;
		run->end += batch->stored;
		if (output_takes_turns(out))
			TRY(output_write(out, batch->data, batch->stored, offset, err));
		pass_turn(run);
	}
	for (uint64_t at = 0; run->frames && at < batch->size; at += FRAME_SIZE)
		run->frames[(batch->begin + at) / FRAME_SIZE].offset += offset;
	if (output_takes_turns(out))
		return 0;
	THROUGH_GATE(out->sequential ? NULL : &run->gate);
	return output_write(out, batch->data, batch->stored, offset, err);
}

static int write_batch(struct run *run, size_t index, struct ckptfs_error *err)
{
	const struct ckptfs_writer *writer = run->writer;
	CLEANUP(batch_free) struct batch batch = { .run = run, .begin = index * BATCH_SIZE };

	TRY(progress_check(run->progress, err));
	batch.size = MIN(BATCH_SIZE, writer->header.data_size - batch.begin);
	batch.first = pieces_after(&writer->pieces, batch.begin);
	batch.stop = writer->pieces.items + writer->pieces.count;
	batch.slot = pool_borrow(run->engine->pool, -1, batch.size);
	if (!batch.slot)
		return error_no_memory(err);
	batch.data = slot_data(batch.slot);
	TRY(fill(&batch, err));
	if (writer->base)
		TRY(fetch_base(&batch, err));
	TRY(encode(&batch, err));
	TRY(store(&batch, index, err));
	run->progress->done += batch.bytes;
	return 0;
}

static int step(void *arg, size_t index, struct ckptfs_error *err)
{
	int rc = write_batch(arg, index, err);

	if (rc < 0)
		give_up(arg);
	return rc;
}

/* A batch that reads from a server holds a second slot meanwhile. */
static unsigned choose_width(const struct run *run)
{
	const struct catalog *last = NULL;
	unsigned width = run->gate.width;

	for (size_t i = 0; i < run->writer->pieces.count; i++) {
		const struct catalog *source = run->writer->pieces.items[i].origin.catalog;

		if (source != last && catalog_is_far(source))
			width = MAX(width, engine_width(run->engine, source) / 2);
		last = source;
	}
	return width;
}

int writer_write_frames(struct ckptfs_writer *writer, struct pack_frame *frames, uint64_t *end,
			struct progress *progress, struct ckptfs_error *err)
{
	CLEANUP(engine_freep) struct engine *own = NULL;
	struct engine *engine;
	struct run run = { .writer = writer,
			   .progress = progress,
			   .frames = frames,
			   .lock = PTHREAD_MUTEX_INITIALIZER,
			   .turned = PTHREAD_COND_INITIALIZER,
			   .begin = frames ? IO_ALIGN : 0,
			   .end = frames ? IO_ALIGN : 0 };
	int rc;

	if (!writer->snapshot)
		TRY(engine_new(&writer->settings, 0, &own, err));
	run.engine = engine = own ?: snapshot_staging(writer->snapshot)->engine;
	gate_init(&run.gate, MIN(engine->settings.threads, MAX_WRITERS), NULL);
	engine_hold_gpus(engine);
	rc = own ? writer_find_sources(writer, engine->gpus, err) : 0;
	/* It gets no `progress`: a batch that was handed out must take its turn or give up. */
	if (rc == 0)
		rc = workers_for(engine->workers, div_up(writer->header.data_size, BATCH_SIZE),
				 choose_width(&run), step, &run, NULL, err);
	engine_release_gpus(engine, true);
	*end = writer->compress ? run.end : run.begin + writer->header.data_size;
	return rc;
}
