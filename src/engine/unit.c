#include "engine/unit.h"

#include <limits.h>

#include "sink/dma.h"
#include "sink/host.h"

/* Reading straight into the destinations saves a copy, but takes a call for each. */
#define SCATTER_MIN_AVERAGE (16 * KIB)
#define SCATTER_MIN_ROW 512
/* What stays in a core's own cache between being read and being copied. */
#define STRIP (256 * KIB)

struct block {
	struct worker *worker;
	const struct unit *unit;
	struct block_id id;
	uint64_t base, size; /* in the store: the whole block, or a strip of it */
	struct ckptfs_error *err;
	/* What its copies need. */
	struct pages pages;
	uint64_t copies, bytes, uploaded;
	uint64_t untouched;		    /* bytes that can go to a GPU straight from the slot */
	const struct request *first, *last; /* that they serve, in the order of the store */
	bool serves_several;
	struct gpu *gpu; /* one of those that they write to */
	bool can_scatter, can_use_cufile, can_go_in_strips;
	/* Of a plain store's pages, those that the page cache lacks; once `probed`. */
	struct pages cold;
	bool probed;
	struct slot *slot;
};

static int for_each_copy(struct block *block,
			 int (*visit)(void *arg, const struct request *request, struct copy *copy))
{
	return unit_copies(block->worker->plan, block->unit, block->base, block->size, visit,
			   block);
}

/* Whether the copy takes one range of the file, unchanged, to rows of a good size. */
static bool is_scatter(const struct copy *copy)
{
	uint64_t width = copy->ndim == 2 ? copy->dims[1].count * copy->to_size : 0;

	return conversion_is_copy(copy->how) && copy_has_rows(copy) &&
	       (copy->ndim < 2 || (width >= SCATTER_MIN_ROW && copy->dims[0].from == width));
}

static int survey(void *arg, const struct request *request, struct copy *copy)
{
	struct block *block = arg;

	copy_mark_pages(copy, &block->pages);
	if (!block->copies++)
		block->first = request;
	block->last = request;
	block->serves_several |= request != block->first;
	block->bytes += copy_bytes(copy);
	block->can_scatter = block->can_scatter && !request->gpu && is_scatter(copy);
	block->can_use_cufile = block->can_use_cufile && request->gpu && is_scatter(copy) &&
				copy->ndim < 2 && !copy->length;
	block->can_go_in_strips = block->can_go_in_strips && copy_has_rows(copy);
	if (request->gpu) {
		block->gpu = request->gpu;
		block->uploaded += copy_bytes(copy);
		block->untouched += dma_is_efficient(copy) ? copy_bytes(copy) : 0;
	}
	return 0;
}

static int open_file(const struct block *block)
{
	return reader_open(block->worker->reader, block->unit->store->file, block->err);
}

static int probe(struct block *block, const struct pages *pages)
{
	TRY(open_file(block));
	block->cold = reader_cold_pages(block->worker->reader, block->base, pages);
	block->probed = true;
	return 0;
}

static bool bypasses_page_cache(const struct block *block)
{
	return reader_is_direct(block->worker->reader) && pages_bytes(&block->cold);
}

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

static int decode(struct block *block, struct pages *pages, const struct pages *valid)
{
	const struct store *store = block->unit->store;
	struct fetcher *fetcher = reader_fetcher(block->worker->reader);
	struct span spans[SLOT_PAGES / 2];
	size_t count = 0;

	if (!fetcher)
		return error_no_memory(block->err);
	pages_widen(pages, store->codec->grain, 0);
	pages_subtract(pages, valid);
	for (uint64_t begin, end = 0; pages_next_run(pages, &begin, &end);)
		spans[count++] = (struct span){ block->base + begin, end - begin,
						slot_data(block->slot) + begin };
	return store->codec->decode(store, fetcher, spans, count, block->err);
}

static int fill(struct block *block, struct pages *pages, const struct pages *valid)
{
	const struct store *store = block->unit->store;
	struct reader *reader = block->worker->reader;

	if (store->codec)
		return decode(block, pages, valid);
	if (!block->probed)
		TRY(probe(block, pages));
	return reader_fill(reader, block->base, slot_data(block->slot), pages, &block->cold, valid,
			   block->err);
}

/* Ends a block's reading. A change of the file is the better explanation of any failure. */
static int checked(const struct block *block, int rc)
{
	TRY(reader_check(block->worker->reader, block->err));
	return rc;
}

static int numa_node(const struct block *block)
{
	return block->gpu ? gpu_numa_node(block->gpu) : -1;
}

/* A block that gives a file read little, as in a transposed chunk, will be read again. */
static bool gives_little(const struct block *block, const struct pages *read)
{
	return !block->gpu && block->bytes < pages_bytes(read) / 4 && pages_bytes(read) > MIB;
}

static int deliver(void *arg, const struct request *request, struct copy *copy)
{
	struct block *block = arg;

	copy->from += (uintptr_t)slot_data(block->slot);
	if (!request->gpu) {
		host_copy(copy);
		return 0;
	}
	/* The next strip overwrites this one, so no upload may leave from it. */
	return (block->size <= STRIP ? uploader_stage : uploader_copy)(&block->worker->uploader,
								       request, copy, block->err);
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
	block->slot = pool_borrow(uploader->engine->pool, numa_node(block), STRIP);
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

		for_each_copy(&strip, survey);
		if (!strip.copies)
			continue;
		TRY(fill(&strip, &strip.pages, &(struct pages){ 0 }));
		TRY(for_each_copy(&strip, deliver));
	}
	return uploader_flush(uploader, block->err);
}

/* 1 if the block went from its file to its destinations without being held in a slot. */
static int try_shortcut(struct block *block)
{
	struct worker *worker = block->worker;
	int rc;

	block->can_go_in_strips = block->can_go_in_strips && block->untouched < block->bytes / 2;
	if (!(block->can_scatter || block->can_use_cufile || block->can_go_in_strips) ||
	    (block->copies > 2 && block->bytes / block->copies < SCATTER_MIN_AVERAGE) ||
	    pool_has_block(worker->transfer->engine->pool, &block->id))
		return 0;
	TRY(probe(block, &block->pages));
	if (block->can_scatter ? !bypasses_page_cache(block) : block->can_use_cufile) {
		rc = for_each_copy(block, block->can_scatter ? scatter : read_to_gpu);
		if (rc == -EAGAIN)
			return 0;
		TRY(checked(block, rc));
		return 1;
	}
	if (!block->can_go_in_strips || pages_bytes(&block->cold) ||
	    (worker->transfer->keep && gives_little(block, &block->pages)))
		return 0;
	TRY(checked(block, carry_in_strips(block)));
	return 1;
}

/* Leaves block->slot holding the pages, and kept if that is worth it. */
static int obtain(struct block *block)
{
	struct worker *worker = block->worker;
	const struct transfer *transfer = worker->transfer;
	const struct store_codec *codec = block->unit->store->codec;
	struct pool *pool = transfer->engine->pool;
	struct pages missing = block->pages, valid;
	bool costly = false;

	block->slot = pool_take_block(pool, &block->id, numa_node(block), &missing, &valid);
	if (!block->slot)
		return error_no_memory(block->err);
	uploader_adopt(&worker->uploader, block->slot);
	worker->tally.cache += pages_bytes(&block->pages) - pages_bytes(&missing);
	if (pages_bytes(&missing)) {
		int rc = open_file(block);

		if (rc == 0)
			rc = checked(block, fill(block, &missing, &valid));
		pool_filled(pool, block->slot, rc < 0 ? NULL : &missing);
		TRY(rc);
		costly = worker->tally.paths & PATH_DIRECT || (codec && codec->compressed) ||
			 gives_little(block, &missing);
	}
	if ((transfer->keep == KEEP_HELD || (transfer->keep && costly)) &&
	    pool_keep(pool, block->slot, transfer->keep))
		return error_set(block->err, ENOSPC,
				 "%s: it does not fit in the cache of %s; see the cache option",
				 transfer->catalog->path,
				 human_size(pool_status(pool, 0).limit).text);
	return 0;
}

/*
 * 1 if reading the block now would not save reading it later. An uncompressed pack's bytes lie
 * close enough to their place in the store for the same test.
 */
static int is_not_worth_prefetching(struct block *block)
{
	const struct store_codec *codec = block->unit->store->codec;

	if (codec && codec->compressed)
		return 0;
	TRY(probe(block, &block->pages));
	return !bypasses_page_cache(block);
}

/*
 * Readers and decoders know only the file. A mount's daemon has named the tensors already, and a
 * caller that only checks bytes narrows the damage down itself.
 */
static void name_tensors(const struct block *block, int code)
{
	const struct tensor *first = block->first->tensor, *last = block->last->tensor;
	const struct transfer *transfer = block->worker->transfer;
	struct ckptfs_error *err = block->err;

	if (transfer->catalog->mount_generation || transfer->discard || !first->name_len ||
	    !last->name_len)
		return;
	if (first == last)
		error_format(err, code, "%s, while reading tensor '%s'", err->message, first->name);
	else
		error_format(err, code, "%s, while reading tensors '%s' to '%s'", err->message,
			     first->name, last->name);
}

/* A block that serves one request makes that the one at fault. */
static int blame(const struct block *block, int rc)
{
	size_t index = (size_t)(block->first - block->worker->plan->requests);

	if (rc == -EIO || rc == -EBADMSG)
		name_tensors(block, -rc);
	return block->serves_several ? rc : error_in_request(block->err, rc, index);
}

static int carry(struct block *block)
{
	struct worker *worker = block->worker;
	const struct transfer *transfer = worker->transfer;
	int done = transfer->prefetch ? is_not_worth_prefetching(block) : try_shortcut(block);

	if (done)
		return done;
	TRY(uploader_next(&worker->uploader, block->err));
	TRY(obtain(block));
	if (!transfer->discard)
		TRY(for_each_copy(block, deliver));
	return uploader_flush(&worker->uploader, block->err);
}

int unit_run(struct worker *worker, const struct unit *unit, struct ckptfs_error *err)
{
	const struct transfer *transfer = worker->transfer;
	const struct store_codec *codec = unit->store->codec;
	bool passes = !transfer->discard && transfer->keep != KEEP_HELD;
	struct block block = {
		.worker = worker,
		.unit = unit,
		.id = { unit->store->key, unit->block, transfer->catalog->generation },
		.base = unit->block * BLOCK_SIZE_BYTES,
		.size = BLOCK_SIZE_BYTES,
		.err = err,
		.can_scatter = passes && !codec,
		.can_go_in_strips = passes && !(codec && codec->compressed),
	};

	block.can_use_cufile = block.can_scatter && transfer->engine->settings.io == IO_GDS &&
			       !transfer->catalog->mount_generation;
	for_each_copy(&block, survey);
	if (!block.copies)
		return 0;
	TRY(blame(&block, carry(&block)));
	if (!transfer->discard) {
		worker->tally.delivered += block.bytes;
		worker->tally.uploaded += block.uploaded;
	}
	if (transfer->progress)
		transfer->progress->done += block.bytes;
	return 0;
}
