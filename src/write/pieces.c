#include "write/pieces.h"

static int compare_pieces(const void *left, const void *right)
{
	return COMPARE(((const struct piece *)left)->offset, ((const struct piece *)right)->offset);
}

int pieces_prepare(struct pieces *pieces, struct gpus *gpus, const struct caller_streams *streams,
		   struct ckptfs_error *err)
{
	struct gpu_allocation awaited = { 0 };

	if (pieces->count)
		qsort(pieces->items, pieces->count, sizeof(struct piece), compare_pieces);
	for (size_t i = 0; i < pieces->count; i++) {
		struct piece *piece = &pieces->items[i];
		struct gpu_allocation allocation;

		if (piece->origin.memory != CKPTFS_MEMORY_CUDA)
			continue;
		TRY(gpu_find_allocation(gpus, (uintptr_t)piece->origin.data, &allocation, err));
		piece->gpu = allocation.gpu;
		if (allocation.gpu != awaited.gpu || allocation.context != awaited.context)
			TRY(gpu_wait_for_caller(&allocation, streams, err));
		awaited = allocation;
	}
	return 0;
}

const struct piece *pieces_after(const struct pieces *pieces, uint64_t offset)
{
	size_t low = 0, high = pieces->count;

	while (low < high) {
		size_t middle = (low + high) / 2;
		const struct piece *piece = &pieces->items[middle];

		if (piece->offset + piece->size > offset)
			high = middle;
		else
			low = middle + 1;
	}
	return pieces->items + low;
}
