#include "view/segments.h"

#define MAX_VIEW_SIZE ((uint64_t)1 << 62)

struct view *view_new(const struct catalog *catalog, size_t terms)
{
	struct view *view = calloc(1, sizeof(*view) + terms * sizeof(*view->terms));

	if (view)
		view->catalog = catalog;
	return view;
}

static int add_segment(struct view *view, struct segment segment, struct ckptfs_error *err)
{
	struct segment *added;

	if (!segment.length)
		return 0;
	if (view->body_size + segment.length > MAX_VIEW_SIZE)
		return error_set(err, EFBIG, "%s: its tensors add up to more than 2^62 bytes",
				 view->catalog->path);
	added = ARRAY_PUSH(&view->segments);
	if (!added)
		return error_no_memory(err);
	*added = segment;
	added->offset = view->body_size;
	view->body_size += segment.length;
	return 0;
}

int view_add_box(struct view *view, const struct tensor *tensor, const int64_t *start,
		 const int64_t *size, struct ckptfs_error *err)
{
	struct segment segment = { .tensor = tensor, .start = start, .size = size };

	segment.length = dtype_bytes(view->widened ? view->widened : tensor->dtype,
				     box_volume(tensor->ndim, size ? size : tensor->shape));
	return add_segment(view, segment, err);
}

int view_add_bytes(struct view *view, const struct bytes *bytes, struct ckptfs_error *err)
{
	return add_segment(view,
			   (struct segment){ .length = bytes->size,
					     .literal = bytes->literal,
					     .tensor = bytes->stored },
			   err);
}

void view_pad_head(struct view *view, char filler, size_t unit)
{
	size_t count = round_up(view->head.len, unit) - view->head.len;
	char *padding = buf_extend(&view->head, count);

	if (padding)
		memset(padding, filler, count);
}

/* The first segment that ends after `offset` of the body. */
static size_t first_segment(const struct view *view, uint64_t offset)
{
	size_t low = 0, high = view->segments.count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;
		const struct segment *segment = &view->segments.items[middle];

		if (segment->offset + segment->length <= offset)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static enum tangle chunk_tangle(const struct tensor *tensor, const struct chunk *chunk)
{
	const struct layout *layout = chunk->layout;
	int64_t outer = INT64_MAX;

	if (!layout)
		return TANGLE_NONE;
	for (int d = 0; d < tensor->ndim; d++) {
		if (chunk->size[d] == 1)
			continue;
		/* An inner dimension that strides further, over more than a block in all. */
		if (layout->strides[d] > outer &&
		    (uint64_t)layout->strides[d] > SLOT_SIZE / (uint64_t)chunk->size[d])
			return TANGLE_BLOCKS;
		outer = MIN(outer, layout->strides[d]);
	}
	return layout->store->codec && layout->store->codec->sequential ? TANGLE_DECODER :
									  TANGLE_NONE;
}

const struct segment *view_segment_at(const struct view *view, uint64_t offset)
{
	size_t index = first_segment(view, offset - MIN(offset, view->head.len));

	return index < view->segments.count ? &view->segments.items[index] : NULL;
}

enum tangle view_tangle(const struct view *view, uint64_t offset)
{
	const struct segment *segment = view_segment_at(view, offset);
	const struct tensor *tensor = segment ? segment->tensor : NULL;
	enum tangle worst = TANGLE_NONE;

	for (size_t i = 0; tensor && i < tensor->chunks.count; i++)
		worst = MAX(worst, chunk_tangle(tensor, &tensor->chunks.items[i]));
	return worst;
}

static int read_body(const struct view *view, transfer_fn *run, struct transfer transfer, char *to,
		     uint64_t offset, uint64_t end, struct ckptfs_error *err)
{
	size_t first = first_segment(view, offset);
	size_t stop = MIN(first_segment(view, end - 1) + 1, view->segments.count);
	AUTO_FREE struct request *requests = calloc(stop - first + 1, sizeof(*requests));
	uint64_t at = offset;

	if (!requests)
		return error_no_memory(err);
	for (size_t i = first; i < stop && view->segments.items[i].offset < end; i++) {
		const struct segment *segment = &view->segments.items[i];
		uint64_t begin = MAX(at, segment->offset), skip = begin - segment->offset;
		uint64_t length = MIN(segment->length - skip, end - begin);
		char *place = to + (begin - offset);

		memset(to + (at - offset), 0, begin - at);
		at = begin + length;
		if (segment->literal)
			memcpy(place, segment->literal + skip, length);
		else
			requests[transfer.count++] =
				(struct request){ .tensor = segment->tensor,
						  .start = segment->start,
						  .size = segment->size,
						  .dtype = view->widened,
						  .skip = skip,
						  .length = length,
						  .address = (uintptr_t)place };
	}
	memset(to + (at - offset), 0, end - at);
	transfer.catalog = view->catalog;
	transfer.requests = requests;
	return transfer.count ? run(&transfer, err) : 0;
}

int view_transfer(const struct view *view, transfer_fn *run, struct transfer transfer, void *to,
		  uint64_t offset, uint64_t length, struct ckptfs_error *err)
{
	uint64_t head = view->head.len, in_head = offset < head ? MIN(head - offset, length) : 0;

	if (in_head)
		memcpy(to, view->head.data + offset, in_head);
	if (in_head == length)
		return 0;
	return read_body(view, run, transfer, (char *)to + in_head, offset + in_head - head,
			 offset + length - head, err);
}
