/*
 * Writes a pack's frames in batches of one slot. A worker takes a batch all the way: it fills,
 * compresses, checksums and writes it, so some batches are being written while others are read.
 */
#include "base/gate.h"
#include "engine/transfer.h"
#include "format/pack/planes.h"
#include "write/writer.h"

#define MAX_WRITERS 32 /* bounds the memory */

struct run {
	const struct ckptfs_writer *writer;
	struct engine *engine;
	struct progress *progress;
	struct pack_frame *frames;
	struct gate gate;
	/* Compressed batches take their places in order, so that every run gives the same file. */
	pthread_mutex_t lock;
	pthread_cond_t turned;
	size_t turn;
	bool failed;
	uint64_t end;
};

struct batch {
	struct run *run;
	uint64_t begin, size;		  /* in the address space */
	const struct piece *first, *stop; /* those that it overlaps */
	struct slot *slot;
	uint8_t *data;
	uint64_t bytes, stored; /* of the pieces, and in the file */
	ARRAY(struct request) requests;
	struct gpu *gpu;
	struct gpu_queue *queue;
};

static void batch_free(struct batch *batch)
{
	if (batch->queue)
		gpu_queue_return(batch->queue);
	if (batch->slot)
		pool_release(batch->run->engine->pool, batch->slot);
	free(batch->requests.items);
}

/* The first piece that ends after `offset`. */
static const struct piece *piece_after(const struct ckptfs_writer *writer, uint64_t offset)
{
	size_t low = 0, high = writer->pieces.count;

	while (low < high) {
		size_t middle = (low + high) / 2;
		const struct piece *piece = &writer->pieces.items[middle];

		if (piece->offset + piece->size > offset)
			high = middle;
		else
			low = middle + 1;
	}
	return writer->pieces.items + low;
}

static uint64_t overlap(const struct piece *piece, uint64_t begin, uint64_t size)
{
	return MIN(piece->offset + piece->size, begin + size) - MAX(piece->offset, begin);
}

static int finish_downloads(struct batch *batch, struct ckptfs_error *err)
{
	int rc = 0;

	if (batch->queue) {
		rc = gpu_queue_wait(batch->queue, err);
		gpu_queue_return(TAKE(batch->queue));
	}
	return rc;
}

static int download(struct batch *batch, struct gpu *gpu, const struct gpu_rows *rows,
		    struct ckptfs_error *err)
{
	if (batch->gpu != gpu) {
		TRY(finish_downloads(batch, err));
		pool_pin(batch->run->engine->pool, batch->slot, gpu);
		TRY(gpu_queue_take(gpu, &batch->queue, err));
		batch->gpu = gpu;
	}
	return gpu_queue_copy(batch->queue, GPU_DOWNLOAD, rows, err);
}

/* Copies the batch's share of a piece, or queues that. */
static int fetch(struct batch *batch, const struct piece *piece, uint8_t *to, uint64_t length,
		 struct ckptfs_error *err)
{
	const struct origin *origin = &piece->origin;
	uint64_t skip = MAX(piece->offset, batch->begin) - piece->offset;
	struct request *request;

	if (piece->gpu)
		return download(batch, piece->gpu,
				&(struct gpu_rows){ .to = (uintptr_t)to,
						    .from = (uintptr_t)origin->data + skip,
						    .width = length,
						    .height = 1 },
				err);
	if (!origin->tensor) {
		memcpy(to, (const uint8_t *)origin->data + skip, length);
		return 0;
	}
	request = ARRAY_PUSH(&batch->requests);
	if (!request)
		return error_no_memory(err);
	*request = (struct request){ .tensor = origin->tensor,
				     .start = origin->start,
				     .size = origin->size,
				     .skip = skip,
				     .length = length,
				     .address = (uintptr_t)to };
	return 0;
}

static int fill(struct batch *batch, struct ckptfs_error *err)
{
	struct transfer transfer = { .engine = batch->run->engine, .width = 1 };
	uint64_t filled = 0;

	for (const struct piece *piece = batch->first;
	     piece < batch->stop && piece->offset < batch->begin + batch->size; piece++) {
		uint64_t at = MAX(piece->offset, batch->begin) - batch->begin;
		uint64_t length = overlap(piece, batch->begin, batch->size);

		memset(batch->data + filled, 0, at - filled);
		TRY(fetch(batch, piece, batch->data + at, length, err));
		if (piece->origin.tensor)
			transfer.catalog = piece->origin.catalog;
		filled = at + length;
		batch->bytes += length;
	}
	memset(batch->data + filled, 0, batch->size - filled);
	transfer.requests = batch->requests.items;
	transfer.count = batch->requests.count;
	if (transfer.count)
		TRY(transfer_run(&transfer, err));
	return finish_downloads(batch, err);
}

/* The width of the words that make up most of a frame. */
static unsigned frame_width(const struct batch *batch, uint64_t begin, uint64_t size)
{
	uint64_t bytes[5] = { 0 };

	for (const struct piece *piece = piece_after(batch->run->writer, begin);
	     piece < batch->stop && piece->offset < begin + size; piece++)
		bytes[piece->width] += overlap(piece, begin, size);
	if (bytes[1] > MAX(bytes[2], bytes[4]))
		return 1;
	return bytes[2] > bytes[4] ? 2 : 4;
}

static void pad_to_page(struct batch *batch)
{
	uint64_t end = round_up(batch->stored, IO_ALIGN);

	memset(batch->data + batch->stored, 0, end - batch->stored);
	batch->stored = end;
}

/* Works in place: no frame grows, so none is overwritten before its turn. */
static int encode(struct batch *batch, struct ckptfs_error *err)
{
	CLEANUP(planes_freep) struct planes *planes = NULL;

	/* Without a table of frames, the address space is the file. */
	if (!batch->run->frames) {
		batch->stored = batch->size;
		pad_to_page(batch);
		return 0;
	}
	if (batch->run->writer->compress && !(planes = planes_new()))
		return error_no_memory(err);
	for (uint64_t at = 0; at < batch->size; at += PACK_FRAME_SIZE) {
		uint64_t number = (batch->begin + at) / PACK_FRAME_SIZE;
		int size = (int)MIN(PACK_FRAME_SIZE, batch->size - at), length = size;
		const uint8_t *stored = batch->data + at;

		if (planes)
			length =
				planes_encode(planes, stored, size,
					      frame_width(batch, batch->begin + at, size), &stored);
		if (length < 0)
			return error_no_memory(err);
		if (length == size)
			pad_to_page(batch);
		batch->run->frames[number] =
			(struct pack_frame){ pack_checksum(stored, length, number), batch->stored,
					     length - 1 };
		if (stored != batch->data + batch->stored)
			memmove(batch->data + batch->stored, stored, length);
		batch->stored += length;
	}
	pad_to_page(batch);
	return 0;
}

/* False if another batch has failed, which makes this one pointless. */
static bool take_place(struct run *run, size_t index, uint64_t length, uint64_t *offset)
{
	LOCKED(&run->lock);

	while (run->turn != index && !run->failed)
		pthread_cond_wait(&run->turned, &run->lock);
	*offset = run->end;
	run->end += length;
	run->turn++;
	pthread_cond_broadcast(&run->turned);
	return !run->failed;
}

static void give_up(struct run *run)
{
	LOCKED(&run->lock);

	run->failed = true;
	pthread_cond_broadcast(&run->turned);
}

static int write_batch(struct run *run, size_t index, struct ckptfs_error *err)
{
	const struct ckptfs_writer *writer = run->writer;
	CLEANUP(batch_free) struct batch batch = { .run = run, .begin = index * SLOT_SIZE };
	uint64_t offset = (run->frames ? IO_ALIGN : 0) + batch.begin;

	TRY(progress_check(run->progress, err));
	batch.size = MIN(SLOT_SIZE, writer->header.data_size - batch.begin);
	batch.first = piece_after(writer, batch.begin);
	batch.stop = writer->pieces.items + writer->pieces.count;
	batch.slot = pool_borrow(run->engine->pool, -1, batch.size);
	if (!batch.slot)
		return error_no_memory(err);
	batch.data = slot_data(batch.slot);
	TRY(fill(&batch, err));
	TRY(encode(&batch, err));
	if (writer->compress && !take_place(run, index, batch.stored, &offset))
		return 0;
	for (uint64_t at = 0; run->frames && at < batch.size; at += PACK_FRAME_SIZE)
		run->frames[(batch.begin + at) / PACK_FRAME_SIZE].offset += offset;
	THROUGH_GATE(&run->gate);
	TRY(output_write(&writer->out, batch.data, batch.stored, offset, err));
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

/* Finds the device of each piece that lies on one, and waits for the work queued there. */
static int find_gpus(struct ckptfs_writer *writer, struct gpus *gpus, struct ckptfs_error *err)
{
	struct gpu_allocation awaited = { 0 };

	for (size_t i = 0; i < writer->pieces.count; i++) {
		struct piece *piece = &writer->pieces.items[i];
		struct gpu_allocation allocation;

		if (piece->origin.memory != CKPTFS_MEMORY_CUDA)
			continue;
		TRY(gpu_find_allocation(gpus, (uintptr_t)piece->origin.data, &allocation, err));
		piece->gpu = allocation.gpu;
		if (allocation.gpu != awaited.gpu || allocation.context != awaited.context)
			TRY(gpu_wait_for_caller(&allocation, &writer->streams, err));
		awaited = allocation;
	}
	return 0;
}

int writer_write_frames(struct ckptfs_writer *writer, struct pack_frame *frames, uint64_t *end,
			struct progress *progress, struct ckptfs_error *err)
{
	CLEANUP(engine_freep) struct engine *engine = NULL;
	struct run run = { .writer = writer,
			   .progress = progress,
			   .frames = frames,
			   .lock = PTHREAD_MUTEX_INITIALIZER,
			   .turned = PTHREAD_COND_INITIALIZER,
			   .end = IO_ALIGN };
	int rc;

	TRY(engine_new(&writer->settings, 0, &engine, err));
	run.engine = engine;
	gate_init(&run.gate, MIN(engine->settings.threads, MAX_WRITERS), NULL);
	engine_hold_gpus(engine);
	rc = error_prefix(err, find_gpus(writer, engine->gpus, err), "%s", writer->file.path);
	/* It gets no `progress`: a batch that was handed out must take its turn or give up. */
	if (rc == 0)
		rc = workers_for(engine->workers, div_up(writer->header.data_size, SLOT_SIZE),
				 run.gate.width, step, &run, NULL, err);
	engine_release_gpus(engine, true);
	*end = writer->compress ? run.end : IO_ALIGN + writer->header.data_size;
	return rc;
}
