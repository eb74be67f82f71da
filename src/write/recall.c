#include "write/recall.h"

static void forget(struct recall *recall, size_t number)
{
	struct frame *frame = &recall->frames[number];

	recall->bytes -= frame->length;
	free((void *)frame->data);
	*frame = (struct frame){ 0 };
}

int recall_resize(struct recall **recall, size_t count, uint64_t limit, struct ckptfs_error *err)
{
	struct recall *it = *recall = *recall ?: calloc(1, sizeof(**recall));
	struct frame *frames;

	if (!it)
		return error_no_memory(err);
	while (it->count > count)
		forget(it, --it->count);
	frames = reallocarray(it->frames, count + 1, sizeof(*frames));
	if (!frames)
		return error_no_memory(err);
	memset(frames + it->count, 0, (count - it->count) * sizeof(*frames));
	it->frames = frames;
	it->count = count;
	it->limit = limit;
	return 0;
}

void recall_free(struct recall *recall)
{
	if (!recall)
		return;
	while (recall->count)
		forget(recall, --recall->count);
	free(recall->frames);
	free(recall);
}

void recall_keep(struct recall *recall, size_t number, const struct draft *draft)
{
	struct frame *frame = &recall->frames[number];
	bool coded = draft->ranked && *draft->ranked;
	uint32_t length = coded ? *draft->ranked : draft->used;
	/* In whole pages, a frame mostly fits where it lay. */
	uint32_t size = round_up(length, FRAME_GRAIN);

	if (size != frame->length) {
		forget(recall, number);
		if (recall->bytes + size > recall->limit ||
		    !(frame->data = aligned_alloc(FRAME_ALIGN, size)))
			return;
		recall->bytes += frame->length = size;
	}
	memcpy((void *)frame->data, draft->data, length);
	frame->coded = coded;
}
