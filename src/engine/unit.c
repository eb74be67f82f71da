#include "engine/unit.h"

#include "engine/shortcut.h"
#include "store/backend.h"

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
			 (codec && codec->compressed) || block_gives_little(block, &missing);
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

	if (block->unit->store->file->backend->names_tensors || transfer->discard ||
	    !first->name_len || !last->name_len)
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
	int done = transfer->prefetch ? is_not_worth_prefetching(block) : shortcut_try(block);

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
