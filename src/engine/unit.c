#include "engine/unit.h"

#include "engine/coded.h"
#include "engine/recode.h"
#include "engine/shortcut.h"
#include "store/backend.h"

/* A frame is coded as the dtype of its middle, or else of whatever else is in it. */
static int note_dtypes(void *arg, const struct request *request, struct copy *copy)
{
	_Atomic uint8_t *frames = slot_dtypes(((struct block *)arg)->slot);
	uint64_t last = copy->from + copy_source_span(copy);

	(void)request;
	for (uint64_t f = copy->from / FRAME_SIZE; f <= last / FRAME_SIZE; f++)
		if (!frames[f] || copy->from <= f * FRAME_SIZE + FRAME_SIZE / 2)
			frames[f] = copy->how.stored;
	return 0;
}

/* What is to be held is coded at once, so that it need fit only in that form. */
static int keep_block(struct block *block, enum keep keep)
{
	const struct transfer *transfer = block->worker->transfer;
	struct pool *pool = transfer->engine->pool;
	int rc;

	block_copies(block, note_dtypes);
	rc = keep == KEEP_HELD ? recode_block(pool, &block->id, keep) : 0;
	if (rc == 0)
		rc = pool_keep(pool, block->slot, keep);
	if (rc < 0)
		return error_set(block->err, ENOSPC,
				 "%s: it does not fit in the cache of %s; see the cache option",
				 transfer->catalog->path,
				 human_size(pool_status(pool, 0).limit).text);
	return 0;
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

	block->slot = pool_take_block(pool, &block->id, block_numa_node(block), &missing, &valid);
	if (!block->slot)
		return error_no_memory(block->err);
	uploader_adopt(&worker->uploader, block->slot);
	worker->tally.cache += pages_bytes(&block->pages) - pages_bytes(&missing);
	if (pages_bytes(&missing)) {
		int rc = block_open(block);

		if (rc == 0)
			rc = block_checked(block, block_fill(block, &missing, &valid));
		pool_filled(pool, block->slot, rc < 0 ? NULL : &missing);
		TRY(rc);
		costly = worker->tally.paths & (PATH_DIRECT | PATH_NETWORK) ||
			 (codec && codec->compressed && !codec->frames) ||
			 block_gives_little(block, &missing);
	}
	if (transfer->keep == KEEP_HELD ||
	    (transfer->keep && costly && transfer->engine->settings.cache))
		TRY(keep_block(block, transfer->keep));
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
		return codec->frames ? coded_is_in_page_cache(block) : 0;
	TRY(block_probe(block, &block->pages));
	return !block_bypasses_page_cache(block);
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

	if (block->unit->store->file->backend->is_mount || transfer->discard || !first->name_len ||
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
	int done = coded_try_cache(block);

	if (!done && transfer->prefetch)
		done = is_not_worth_prefetching(block);
	else if (!done)
		done = coded_try_store(block) ?: shortcut_try(block);
	if (done)
		return done;
	TRY(uploader_next(&worker->uploader, block->err));
	TRY(obtain(block));
	if (!transfer->discard)
		TRY(block_deliver(block, uploader_copy));
	return uploader_flush(&worker->uploader, block->err);
}

int unit_run(struct worker *worker, const struct unit *unit, struct ckptfs_error *err)
{
	const struct transfer *transfer = worker->transfer;
	struct block block = {
		.worker = worker,
		.unit = unit,
		.id = { unit->store->key, unit->block, transfer->catalog->generation },
		.base = unit->block * BLOCK_SIZE_BYTES,
		.size = BLOCK_SIZE_BYTES,
		.err = err,
	};

	block_survey(&block);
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
