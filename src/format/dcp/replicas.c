#include "format/dcp/replicas.h"

#include <fcntl.h>

#include "format/dcp/item.h"
#include "format/folder.h"

#define MAX_COMPARED (64 * KIB)
#define ITEMS_AHEAD 256
#define STEPS_THAT_MUST_MATCH 8

static const char *name_of(const struct dcp_repeat *repeat)
{
	return repeat->scalar ? repeat->scalar->name : repeat->value->name;
}

static const struct item *lowest_item(const struct dcp_repeat *repeat)
{
	return &(repeat->scalar ?: repeat->value->blob.stored)->chunks.items->item;
}

/*
 * Ranks with metadata of their own finish apart, and no time tells a slow rank from one that still
 * holds the last save. A step counter that each has stored does.
 */
int dcp_note_repeat(struct dcp_ranks *ranks, const struct tensor *scalar, const struct value *value,
		    const struct item *item, struct ckptfs_error *err)
{
	struct dcp_repeat *repeat = ARRAY_PUSH(&ranks->repeats);

	if (!repeat)
		return error_no_memory(err);
	*repeat = (struct dcp_repeat){ scalar, value, *item, ranks->rank, false };
	repeat->must_match = has_suffix(name_of(repeat), "step") && item->length <= MAX_COMPARED &&
			     ranks->steps++ < STEPS_THAT_MUST_MATCH;
	return 0;
}

/* Any other item counts as different. That is never wrong, and a truncated one is then reported. */
static bool is_worth_reading(const struct dcp_repeat *repeat)
{
	const struct item *item = &repeat->item;

	return item->length == lowest_item(repeat)->length && item->length <= MAX_COMPARED &&
	       item->offset + item->length <= item->store->size;
}

static int add_own_entry(struct catalog *catalog, const struct dcp_repeat *repeat,
			 struct ckptfs_error *err)
{
	const struct tensor *scalar = repeat->scalar;
	const struct item *item = &repeat->item;
	const char *where = item->store->file->path;
	CLEANUP(buf_free) struct buf name = { 0 };
	struct tensor *tensor;
	struct value *value;
	struct chunk *chunk;

	buf_add(&name, name_of(repeat), scalar ? scalar->name_len : repeat->value->name_len);
	TRY(name_after_rank(&name, repeat->rank, err));
	if (!scalar) {
		TRY(catalog_add_value(catalog, where, name.data, name.len, &value, err));
		return blame_entry(err,
				   catalog_store_bytes(catalog, item->store, item->offset,
						       item->length, &value->blob, err),
				   where, "value", name_of(repeat));
	}
	TRY(catalog_add_tensor(catalog, where, name.data, name.len, scalar->stored, 0,
			       scalar->shape, &tensor, err));
	TRY(catalog_add_chunk(catalog, tensor, NULL, NULL, item, &chunk, err));
	if (item->kind != DCP_SAFETENSORS)
		return 0;
	return chunk_place(tensor, chunk, item->store, item->offset, item->length, NULL, 0, err);
}

static int settle(struct catalog *catalog, struct comparer *comparer,
		  const struct dcp_repeat *repeat, struct ckptfs_error *err)
{
	const struct item *lowest = lowest_item(repeat), *own = &repeat->item;

	if (is_worth_reading(repeat)) {
		int same = items_match(comparer, lowest, own, own->length, err);

		if (same)
			return MIN(same, 0);
	}
	if (repeat->must_match)
		return error_set(
			err, EINPROGRESS,
			"%s: '%s' differs from that in %s: a save is overwriting this checkpoint, or "
			"died doing so",
			own->store->file->path, name_of(repeat), file_name(lowest->store->file));
	return add_own_entry(catalog, repeat, err);
}

/* The items are scattered, so the disk is asked for many at once. */
int dcp_add_own_entries(struct catalog *catalog, struct dcp_ranks *ranks, struct ckptfs_error *err)
{
	CLEANUP(cursor_close) struct cursor ahead = { 0 };
	const struct dcp_repeat *repeats = ranks->repeats.items;
	size_t count = ranks->repeats.count;

	for (size_t i = 0; i < count + ITEMS_AHEAD; i++) {
		if (i < count && is_worth_reading(&repeats[i])) {
			const struct item *item = &repeats[i].item;

			TRY(cursor_move(&ahead, item, err));
			posix_fadvise(ahead.fd, (off_t)item->offset, (off_t)item->length,
				      POSIX_FADV_WILLNEED);
		}
		if (i >= ITEMS_AHEAD)
			TRY(settle(catalog, &ranks->comparer, &repeats[i - ITEMS_AHEAD], err));
	}
	return 0;
}

/*
 * With metadata for each rank, a plain tensor may be a replica or each rank's own. The end of an
 * item holds its CRC or, where there is none, its last values. A small one, such as a generator's
 * state, is compared whole.
 */
int dcp_compare_replicas(struct dcp_ranks *ranks, struct tensor *tensor, struct ckptfs_error *err)
{
	struct chunk *first = tensor->chunks.items, *last = first + tensor->chunks.count - 1;
	struct item a = first->item, b = last->item;
	uint64_t volume = box_volume(tensor->ndim, tensor->shape);
	uint64_t len = a.length <= MAX_COMPARED ? a.length : LOCATE_PREFETCH;
	int same = a.length == b.length;

	if (box_volume(tensor->ndim, first->size) != volume ||
	    box_volume(tensor->ndim, last->size) != volume)
		return 0;
	a.offset += a.length - len;
	b.offset += a.length - len;
	if (same)
		TRY(same = items_match(&ranks->comparer, &a, &b, len, err));
	if (!same)
		first->item.kind = DCP_DISPUTED;
	return 0;
}

int dcp_check_disputes(const struct catalog *catalog, struct ckptfs_error *err)
{
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];

		if (tensor->chunks.count && tensor->chunks.items->item.kind == DCP_DISPUTED)
			return refuse_disputed(catalog->path, tensor, RANKS_DIFFER, err);
	}
	return 0;
}
