#include "view/view.h"

#include "engine/locate.h"
#include "view/segments.h"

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

bool view_has_whole_rows(const struct view *view)
{
	for (size_t i = 0; i < view->segments.count; i++) {
		const struct tensor *tensor = view->segments.items[i].tensor;

		for (size_t c = 0; tensor && c < tensor->chunks.count; c++)
			for (int d = 1; d < tensor->ndim; d++)
				if (tensor->chunks.items[c].size[d] != tensor->shape[d])
					return false;
	}
	return true;
}

int view_read(const struct view *view, struct engine *engine, enum keep keep, void *to,
	      uint64_t offset, uint64_t length, struct ckptfs_error *err)
{
	return view_transfer(view, transfer_run,
			     (struct transfer){ .engine = engine, .keep = keep }, to, offset,
			     length, err);
}

static int only_locate(const struct transfer *transfer, struct ckptfs_error *err)
{
	return locate_chunks(transfer, engine_width(transfer->engine, transfer->catalog), err);
}

int view_read_next(const struct view *view, struct engine *engine, void *to, uint64_t offset,
		   uint64_t length, struct ckptfs_error *err)
{
	uint64_t end = offset + length, shared = end; /* from here on, with the next read */

	TRY(view_transfer(view, only_locate, (struct transfer){ .engine = engine }, to, offset,
			  length, err));
	if (view_tangle(view, end) == TANGLE_BLOCKS)
		shared = MIN(MAX(view->head.len + view_segment_at(view, end)->offset, offset), end);
	if (shared > offset) {
		TRY(view_read(view, engine, KEEP_NOTHING, to, offset, shared - offset, err));
		pool_evict(engine->pool, 0);
	}
	if (shared == end)
		return 0;
	return view_read(view, engine, KEEP_CACHED, (char *)to + (shared - offset), shared,
			 end - shared, err);
}

int view_read_whole(const struct view *view, struct engine *engine, void *to,
		    struct progress *progress, struct ckptfs_error *err)
{
	struct transfer transfer = { .engine = engine, .keep = KEEP_NOTHING, .progress = progress };

	return view_transfer(view, transfer_run, transfer, to, 0, view_size(view), err);
}

int view_read_all(const struct view *view, struct engine *engine, struct buf *out,
		  struct ckptfs_error *err)
{
	char *to = buf_extend(out, view_size(view));

	if (!to)
		return error_no_memory(err);
	return view_read_whole(view, engine, to, NULL, err);
}
