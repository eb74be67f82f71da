#include "sink/dma.h"

/* Rows this wide reach nine tenths of the link's speed. */
#define WIDE_ROW 128

bool dma_is_efficient(const struct copy *copy)
{
	uint64_t width = copy_row_width(copy);

	if (!conversion_is_copy(copy->how) || copy->length || !copy_has_rows(copy) ||
	    copy->ndim > 2)
		return false;
	return copy->ndim < 2 || (width >= WIDE_ROW && copy->dims[0].from >= width);
}

int dma_copy(struct gpu_queue *queue, enum gpu_direction direction, struct copy *copy,
	     struct ckptfs_error *err)
{
	struct copy_walk at = { .from = copy->from, .to = copy->to };
	struct copy_dim down;
	uint64_t width;
	int longest;

	copy_simplify(copy, BY_DESTINATION);
	width = copy_take_row(copy) * copy->to_size;
	longest = copy->ndim - 1;
	for (int d = 0; d < copy->ndim; d++)
		if (copy->dims[d].count > copy->dims[longest].count)
			longest = d;
	down = copy_take_dim(copy, longest);
	do {
		struct gpu_rows rows = { at.to, at.from, width, down.count, down.to, down.from };

		TRY(gpu_queue_copy(queue, direction, &rows, err));
	} while (copy_step(copy, &at));
	return 0;
}
