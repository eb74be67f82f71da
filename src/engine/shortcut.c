#include "engine/shortcut.h"

#include <limits.h>

#include "store/crc_log.h"

/* Each of these ways saves a copy in memory, but may take a call for each of the block's copies. */
#define MIN_AVERAGE_COPY (16 * KIB)
/* What stays in a core's own cache between being read and being copied. */
#define STRIP (256 * KIB)
/* What stays in the shared cache until it is uploaded, with two in use by each thread. */
#define HALF (SLOT_SIZE / 2)

static int read_rows(void *arg, struct copy *copy)
{
	struct block *block = arg;
	uint64_t offset = block->base + copy->from, width, at_once;
	bool cold = pages_bytes(&block->cold);
	struct crc_log *log = block->unit->store->file->crc_log;
	struct iovec parts[IOV_MAX];
	struct copy_dim rows;

	copy_simplify(copy, BY_SOURCE);
	width = copy_take_row(copy) * copy->to_size;
	rows = copy_take_dim(copy, copy->ndim - 1);
	at_once = rows.from == width ? IOV_MAX : 1;
	if (copy->length) {
		offset += copy->skip;
		width = copy->length;
	}
	for (uint64_t first = 0; first < rows.count; first += at_once) {
		uint64_t count = MIN(rows.count - first, at_once);

		for (uint64_t i = 0; i < count; i++)
			parts[i] = (struct iovec){ as_pointer(copy->to + (first + i) * rows.to),
						   width };
		TRY(io_scatter(block->worker->io, offset + first * rows.from, parts, (int)count,
			       cold, block->err));
	}
	for (uint64_t i = 0; log && i < rows.count; i++)
		crc_log_note(log, offset + i * rows.from, as_pointer(copy->to + i * rows.to),
			     width);
	return 0;
}

static int scatter(void *arg, const struct request *request, struct copy *copy)
{
	struct block *block = arg;

	if (!request->gpu)
		return read_rows(block, copy);
	return uploader_fill(&block->worker->uploader, request, copy, read_rows, block, block->err);
}

static int carry_scattered(struct block *block)
{
	TRY(block_copies(block, scatter));
	return uploader_flush(&block->worker->uploader, block->err);
}

/* Storage wants few, large requests, which only a whole range for host memory gives it this way. */
static bool is_worth_scattering(const struct block *block)
{
	return !pages_bytes(&block->cold) ||
	       !(block->gpu || block->has_gaps || block_bypasses_page_cache(block));
}

/* -EAGAIN if libcufile declines. */
static int read_to_gpu(void *arg, const struct request *request, struct copy *copy)
{
	struct block *block = arg;
	int rc = io_read_to_gpu(block->worker->io, block->base + copy->from, request->gpu, copy->to,
				copy_bytes(copy), block->err);

	return rc == 0 ? -EAGAIN : MIN(rc, 0);
}

/* Carries a range of the block through the start of its slot. */
static int carry_part(const struct block *block, uint64_t base, uint64_t size, upload_fn *upload)
{
	struct block part = { .worker = block->worker,
			      .unit = block->unit,
			      .base = base,
			      .size = MIN(size, block->base + block->size - base),
			      .err = block->err,
			      .probed = true,
			      .slot = block->slot };

	block_survey(&part);
	if (!part.copies)
		return 0;
	TRY(block_fill(&part, &part.pages, &(struct pages){ 0 }));
	return block->worker->transfer->discard ? 0 : block_deliver(&part, upload);
}

/*
 * Bytes that the processor has to touch anyway, to cast, gather or check them, come from the page
 * cache in parts of `step` bytes. So they cross the memory bus once, not thrice.
 */
static int carry_in_parts(struct block *block, uint64_t step)
{
	struct uploader *uploader = &block->worker->uploader;
	uint64_t end = block->base + block->size;
	/* The next strip overwrites this one, so no upload may leave from it. */
	upload_fn *upload = step < HALF ? uploader_stage : uploader_copy;

	for (uint64_t half = block->base; half < end; half += HALF) {
		TRY(uploader_next(uploader, block->err));
		block->slot = pool_borrow(uploader->engine->pool, block_numa_node(block),
					  step < HALF || uploader->brief ? STRIP : SLOT_SIZE);
		if (!block->slot)
			return error_no_memory(block->err);
		uploader_adopt(uploader, block->slot);
		for (uint64_t at = half; at < MIN(half + HALF, end); at += step)
			TRY(carry_part(block, at, step, upload));
		TRY(uploader_flush(uploader, block->err));
	}
	return 0;
}

static int carried(const struct block *block, int rc)
{
	TRY(block_checked(block, rc));
	return 1;
}

int shortcut_try(struct block *block)
{
	const struct transfer *transfer = block->worker->transfer;
	const struct store_codec *codec = block->unit->store->codec;
	bool scatters = !codec && block->can_scatter && !transfer->discard;
	bool uses_cufile =
		scatters && block->can_use_cufile && transfer->engine->settings.io == IO_GDS;
	bool goes_in_parts = !(codec && codec->compressed) && block->has_rows;

	if ((transfer->discard && transfer->keep) || transfer->keep == KEEP_HELD ||
	    !(scatters || uses_cufile || goes_in_parts) ||
	    (block->copies > 2 && block->bytes / block->copies < MIN_AVERAGE_COPY) ||
	    pool_has_block(transfer->engine->pool, &block->id))
		return 0;
	TRY(block_probe(block, &block->pages));
	if (scatters && is_worth_scattering(block))
		return carried(block, carry_scattered(block));
	if (uses_cufile) {
		int rc = block_copies(block, read_to_gpu);

		return rc == -EAGAIN ? 0 : carried(block, rc);
	}
	if (!goes_in_parts || pages_bytes(&block->cold) ||
	    (transfer->keep && block_gives_little(block, &block->pages)))
		return 0;
	return carried(block,
		       carry_in_parts(block, block->untouched < block->bytes / 2 ? STRIP : HALF));
}
