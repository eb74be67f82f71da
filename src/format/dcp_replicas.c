#include "format/dcp_replicas.h"

#include "format/dcp_item.h"
#include "format/folder.h"
#include "format/reader.h"

#define MAX_COMPARED (64 * KIB)
#define MAX_STEPS_COMPARED 8 /* for each rank: Adam has a counter for every parameter */

/*
 * Ranks with metadata of their own finish apart, and no time tells a slow rank from one that still
 * holds the last save. A step counter that each has stored does.
 */
int dcp_require_same_step(const char *name, const struct item *known, const struct item *item,
			  size_t *compared, struct ckptfs_error *err)
{
	int same = known->length == item->length;

	if (!has_suffix(name, "step") || item->length > MAX_COMPARED ||
	    (*compared)++ >= MAX_STEPS_COMPARED)
		return 0;
	if (same)
		TRY(same = items_match(known, item, item->length, err));
	if (same)
		return 0;
	return error_set(
		err, EINPROGRESS,
		"%s: '%s' differs from that in %s: a save is overwriting this checkpoint, or "
		"died doing so",
		item->store->file->path, name, file_name(known->store->file));
}

/*
 * With metadata for each rank, a plain tensor may be a replica or each rank's own. The end of an
 * item holds its CRC or, where there is none, its last values. A small one, such as a generator's
 * state, is compared whole. Ranks 1, 2, 4 and so on differ from rank 0 along each axis of a mesh.
 */
int dcp_compare_replicas(struct tensor *tensor, struct ckptfs_error *err)
{
	size_t rank = tensor->chunks.count - 1;
	struct chunk *first = tensor->chunks.items, *last = first + rank;
	struct item a = first->item, b = last->item;
	uint64_t volume = box_volume(tensor->ndim, tensor->shape);
	uint64_t len = a.length <= MAX_COMPARED ? a.length : LOCATE_PREFETCH;
	int same = a.length == b.length;

	if (rank & (rank - 1) || box_volume(tensor->ndim, first->size) != volume ||
	    box_volume(tensor->ndim, last->size) != volume)
		return 0;
	a.offset += a.length - len;
	b.offset += a.length - len;
	if (same)
		TRY(same = items_match(&a, &b, len, err));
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
