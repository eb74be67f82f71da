#include "view/segments.h"

#define MAX_VIEW_SIZE ((uint64_t)1 << 62)

struct view *view_new(const struct catalog *catalog, size_t terms)
{
	struct view *view = calloc(1, sizeof(*view) + terms * sizeof(*view->terms));

	if (view)
		view->catalog = catalog;
	return view;
}

void view_free(struct view *view)
{
	if (!view)
		return;
	buf_free(&view->head);
	free(view->segments.items);
	free(view);
}

uint64_t view_size(const struct view *view)
{
	return view->head.len + view->body_size;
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

/* snprintf would take most of the time of listing a large checkpoint. */
void add_terms(struct buf *out, int count, const int64_t *terms, const char *separator)
{
	for (int i = 0; i < count; i++) {
		char digits[20], *end = digits + sizeof(digits), *at = end;

		for (int64_t rest = terms[i]; rest || at == end; rest /= 10)
			*--at = (char)('0' + rest % 10);
		if (i)
			buf_puts(out, separator);
		buf_add(out, at, (size_t)(end - at));
	}
}

int view_text(struct buf *text, struct view **out, struct ckptfs_error *err)
{
	TRY(buf_check(text, err));
	*out = view_new(NULL, 0);
	if (!*out)
		return error_no_memory(err);
	(*out)->head = *text;
	*text = (struct buf){ 0 };
	return 0;
}

int view_box(const struct catalog *catalog, const struct tensor *tensor, const struct box *box,
	     struct view **out, struct ckptfs_error *err)
{
	size_t ndim = box ? (size_t)tensor->ndim : 0;
	CLEANUP(view_freep) struct view *view = view_new(catalog, 2 * ndim);
	struct request request = { .tensor = tensor };

	if (!view)
		return error_no_memory(err);
	if (ndim) {
		request.start = memcpy(view->terms, box->start, ndim * sizeof(int64_t));
		request.size = memcpy(view->terms + ndim, box->size, ndim * sizeof(int64_t));
		TRY(request_check(catalog, &request, NULL, err));
	}
	TRY(view_add_box(view, tensor, request.start, request.size, err));
	*out = TAKE(view);
	return 0;
}

int view_bytes(const struct catalog *catalog, const struct bytes *bytes, struct view **out,
	       struct ckptfs_error *err)
{
	CLEANUP(view_freep) struct view *view = view_new(catalog, 0);

	if (!view)
		return error_no_memory(err);
	TRY(view_add_bytes(view, bytes, err));
	*out = TAKE(view);
	return 0;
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

/* NULL past the last. */
static const struct segment *segment_at(const struct view *view, uint64_t offset)
{
	size_t index = first_segment(view, offset - MIN(offset, view->head.len));

	return index < view->segments.count ? &view->segments.items[index] : NULL;
}

enum tangle view_tangle(const struct view *view, uint64_t offset)
{
	const struct segment *segment = segment_at(view, offset);
	const struct tensor *tensor = segment ? segment->tensor : NULL;
	enum tangle worst = TANGLE_NONE;

	for (size_t i = 0; tensor && i < tensor->chunks.count; i++)
		worst = MAX(worst, chunk_tangle(tensor, &tensor->chunks.items[i]));
	return worst;
}

static int read_body(const struct view *view, struct transfer transfer, char *to, uint64_t offset,
		     uint64_t end, struct ckptfs_error *err)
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
	return transfer.count ? transfer_run(&transfer, err) : 0;
}

int view_transfer(const struct view *view, struct transfer transfer, void *to, uint64_t offset,
		  uint64_t length, struct ckptfs_error *err)
{
	uint64_t head = view->head.len, in_head = offset < head ? MIN(head - offset, length) : 0;

	if (in_head)
		memcpy(to, view->head.data + offset, in_head);
	if (in_head == length)
		return 0;
	return read_body(view, transfer, (char *)to + in_head, offset + in_head - head,
			 offset + length - head, err);
}

int view_read(const struct view *view, struct engine *engine, enum keep keep, void *to,
	      uint64_t offset, uint64_t length, struct ckptfs_error *err)
{
	return view_transfer(view, (struct transfer){ .engine = engine, .keep = keep }, to, offset,
			     length, err);
}

int view_read_next(const struct view *view, struct engine *engine, void *to, uint64_t offset,
		   uint64_t length, struct ckptfs_error *err)
{
	bool shares = view_tangle(view, offset) == TANGLE_BLOCKS &&
		      segment_at(view, offset) == segment_at(view, offset + length);

	TRY(view_read(view, engine, shares ? KEEP_CACHED : KEEP_NOTHING, to, offset, length, err));
	if (!shares)
		pool_evict(engine->pool, 0);
	return 0;
}

int view_read_all(const struct view *view, struct engine *engine, struct buf *out,
		  struct ckptfs_error *err)
{
	char *to = buf_extend(out, view_size(view));

	if (!to)
		return error_no_memory(err);
	return view_read(view, engine, KEEP_NOTHING, to, 0, view_size(view), err);
}
