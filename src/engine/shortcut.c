#include "engine/shortcut.h"

#include <limits.h>

/* Each of these ways saves a copy in memory, but may take a call for each of the block's copies. */
#define MIN_AVERAGE_COPY (16 * KIB)
/* What stays in a core's own cache between being read and being copied. */
#define STRIP (256 * KIB)

static int scatter(void *arg, const struct request *request, struct copy *copy)
{
	struct block *block = arg;
	uint64_t width = copy_take_row(copy) * copy->to_size, offset = block->base + copy->from;
	struct copy_dim rows = copy_take_dim(copy, copy->ndim - 1);
	struct iovec parts[IOV_MAX];

	(void)request;
	if (copy->length) {
		offset += copy->skip;
		width = copy->length;
	}
	for (uint64_t first = 0; first < rows.count; first += IOV_MAX) {
		uint64_t count = MIN(rows.count - first, IOV_MAX);

		for (uint64_t i = 0; i < count; i++)
			parts[i] = (struct iovec){ as_pointer(copy->to + (first + i) * rows.to),
						   width };
		TRY(reader_scatter(block->worker->reader, offset + first * width, parts, (int)count,
				   pages_bytes(&block->cold), block->err));
	}
	return 0;
}

/* -EAGAIN if libcufile declines. */
static int read_to_gpu(void *arg, const struct request *request, struct copy *copy)
{
	struct block *block = arg;
	int rc = reader_to_gpu(block->worker->reader, block->base + copy->from, request->gpu,
			       copy->to, copy_bytes(copy), block->err);

	return rc == 0 ? -EAGAIN : MIN(rc, 0);
}

/*
 * Bytes that the processor has to touch anyway, to cast, gather or check them, come from the page
 * cache a strip at a time, each into the same place. So they cross the memory bus once, not thrice.
 */
static int carry_in_strips(struct block *block)
{
	struct uploader *uploader = &block->worker->uploader;
	uint64_t end = block->base + block->size;

	TRY(uploader_next(uploader, block->err));
	block->slot = pool_borrow(uploader->engine->pool, block_numa_node(block), STRIP);
	if (!block->slot)
		return error_no_memory(block->err);
	uploader_adopt(uploader, block->slot);
	for (uint64_t at = block->base; at < end; at += STRIP) {
		struct block strip = { .worker = block->worker,
				       .unit = block->unit,
				       .base = at,
				       .size = MIN(STRIP, end - at),
				       .err = block->err,
				       .probed = true,
				       .slot = block->slot };

		block_survey(&strip);
		if (!strip.copies)
			continue;
		TRY(block_fill(&strip, &strip.pages, &(struct pages){ 0 }));
		/* The next strip overwrites this one, so no upload may leave from it. */
		TRY(block_deliver(&strip, uploader_stage));
	}
	return uploader_flush(uploader, block->err);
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
	bool scatters = !codec && block->can_scatter;
	bool uses_cufile = !codec && block->can_use_cufile &&
			   transfer->engine->settings.io == IO_GDS &&
			   !transfer->catalog->mount_generation;
	bool goes_in_strips = !(codec && codec->compressed) && block->has_rows &&
			      block->untouched < block->bytes / 2;

	if (transfer->discard || transfer->keep == KEEP_HELD ||
	    !(scatters || uses_cufile || goes_in_strips) ||
	    (block->copies > 2 && block->bytes / block->copies < MIN_AVERAGE_COPY) ||
	    pool_has_block(transfer->engine->pool, &block->id))
		return 0;
	TRY(block_probe(block, &block->pages));
	if (scatters && !block_bypasses_page_cache(block))
		return carried(block, block_copies(block, scatter));
	if (uses_cufile) {
		int rc = block_copies(block, read_to_gpu);

		return rc == -EAGAIN ? 0 : carried(block, rc);
	}
	if (!goes_in_strips || pages_bytes(&block->cold) ||
	    (transfer->keep && block_gives_little(block, &block->pages)))
		return 0;
	return carried(block, carry_in_strips(block));
}
