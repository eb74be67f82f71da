#include "format/pack/extents.h"

#include "format/compare.h"

int extents_add(struct extents *extents, const struct tensor *tensor, const struct chunk *chunk,
		struct ckptfs_error *err)
{
	struct extent *extent = ARRAY_PUSH(extents);

	if (!extent)
		return error_no_memory(err);
	*extent = (struct extent){
		.offset = chunk->item.offset,
		.length = dtype_bytes(tensor->stored, box_volume(tensor->ndim, chunk->size)),
		.tensor = tensor,
		.start = chunk->start,
		.size = chunk->size,
	};
	return 0;
}

static int compare_extents(const void *left, const void *right)
{
	const struct extent *a = left, *b = right;
	size_t a_len = a->tensor->stored_name_len, b_len = b->tensor->stored_name_len;
	int order = COMPARE(a->offset, b->offset);

	order = order ?: memcmp(a->tensor->stored_name, b->tensor->stored_name, MIN(a_len, b_len));
	order = order ?: COMPARE(a_len, b_len);
	for (int d = 0; !order && d < MIN(a->tensor->ndim, b->tensor->ndim); d++)
		order = COMPARE(a->start[d], b->start[d]);
	return order;
}

void extents_sort(struct extents *extents)
{
	if (extents->count)
		qsort(extents->items, extents->count, sizeof(*extents->items), compare_extents);
}

/* Their tensors have the same shape. */
static bool have_same_box(const struct extent *a, const struct extent *b)
{
	size_t terms = (size_t)a->tensor->ndim * sizeof(int64_t);

	return !memcmp(a->start, b->start, terms) && !memcmp(a->size, b->size, terms);
}

static bool are_alike(const struct tensor *a, const struct tensor *b)
{
	return tensor_is_like(a, b->stored, b->ndim, b->shape);
}

uint64_t extents_agreement(const struct extents *a, const struct extents *b)
{
	size_t i = 0;

	while (i < a->count && i < b->count && !compare_extents(&a->items[i], &b->items[i]) &&
	       are_alike(a->items[i].tensor, b->items[i].tensor) &&
	       have_same_box(&a->items[i], &b->items[i]))
		i++;
	return MIN(i < a->count ? a->items[i].offset : UINT64_MAX,
		   i < b->count ? b->items[i].offset : UINT64_MAX);
}

void extents_match(struct extents *extents, const struct catalog *base)
{
	size_t kept = 0;

	for (size_t i = 0; i < extents->count; i++) {
		struct extent next = extents->items[i];
		struct extent *last = kept ? &extents->items[kept - 1] : NULL;
		const struct tensor *found = catalog_tensor(base, next.tensor->stored_name,
							    next.tensor->stored_name_len);

		next.base = found && are_alike(found, next.tensor) ? found : NULL;
		if (!last || next.offset >= last->offset + last->length)
			extents->items[kept++] = next;
		else if (next.base && !last->base)
			*last = next;
		else if (next.base)
			last->is_disputed |= next.base->tied_to != last->base->tied_to ||
					     !have_same_box(&next, last);
	}
	extents->count = kept;
}

size_t extents_after(const struct extents *extents, uint64_t offset)
{
	size_t low = 0, high = extents->count;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (extents->items[middle].offset + extents->items[middle].length > offset)
			high = middle;
		else
			low = middle + 1;
	}
	return low;
}

void extents_clear_gaps(const struct extents *extents, const struct span *span)
{
	uint64_t end = span->offset + span->length, filled = span->offset;
	const struct extent *extent;

	FOR_EACH_EXTENT(extent, extents, span->offset, end)
	{
		if (!extent->base)
			continue;
		if (filled < extent->offset)
			memset(span->data + (filled - span->offset), 0, extent->offset - filled);
		filled = MIN(extent->offset + extent->length, end);
	}
	memset(span->data + (filled - span->offset), 0, end - filled);
}
