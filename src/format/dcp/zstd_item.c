#include "format/dcp/zstd_item.h"

#include <zstd.h>
#include <zstd_errors.h>

#include "store/io.h"

#define INPUT_SIZE MIB
#define DISCARD_SIZE (128 * KIB)
#define KEPT_DECODERS 32

struct decoder {
	ZSTD_DCtx *context;
	ZSTD_inBuffer input;
	uint64_t read, position; /* in the frame, and in its content */
	bool ended;
	const struct source *frame; /* for a source of the content */
	uint8_t buffer[INPUT_SIZE], discarded[DISCARD_SIZE];
};

static void decoder_free(struct decoder *decoder)
{
	if (decoder)
		ZSTD_freeDCtx(decoder->context);
	free(decoder);
}
DEFINE_CLEANUP(struct decoder, decoder_free)

static void rewind_decoder(struct decoder *decoder)
{
	ZSTD_DCtx_reset(decoder->context, ZSTD_reset_session_only);
	decoder->input = (ZSTD_inBuffer){ decoder->buffer, 0, 0 };
	decoder->read = decoder->position = 0;
	decoder->ended = false;
}

static struct decoder *decoder_new(void)
{
	struct decoder *decoder = malloc(sizeof(*decoder));

	if (!decoder)
		return NULL;
	decoder->context = ZSTD_createDCtx();
	if (!decoder->context) {
		free(decoder);
		return NULL;
	}
	rewind_decoder(decoder);
	return decoder;
}

/* Stops short only at the frame's end. */
static int decode(struct decoder *decoder, const struct source *frame, void *to, size_t len,
		  struct ckptfs_error *err)
{
	ZSTD_outBuffer output = { to, len, 0 };

	while (output.pos < len && !decoder->ended) {
		size_t before = output.pos, result;

		if (decoder->input.pos == decoder->input.size) {
			/* The first read is small, since only the front may be wanted. */
			size_t size = MIN(decoder->read ? INPUT_SIZE : 2 * DISCARD_SIZE,
					  frame->size - decoder->read);

			TRY(source_read(frame, decoder->buffer, size, decoder->read, err));
			decoder->input = (ZSTD_inBuffer){ decoder->buffer, size, 0 };
			decoder->read += size;
		}
		result = ZSTD_decompressStream(decoder->context, &output, &decoder->input);
		if (ZSTD_getErrorCode(result) == ZSTD_error_memory_allocation)
			return error_no_memory(err);
		if (ZSTD_isError(result) ||
		    (result && !decoder->input.size && output.pos == before))
			return error_set(err, EBADMSG, "%s: bad zstd frame: %s", frame->name,
					 ZSTD_isError(result) ? ZSTD_getErrorName(result) :
								"truncated");
		decoder->position += output.pos - before;
		decoder->ended = !result;
	}
	return 0;
}

static int seek(struct decoder *decoder, const struct source *frame, uint64_t offset,
		struct ckptfs_error *err)
{
	if (offset < decoder->position)
		rewind_decoder(decoder);
	while (decoder->position < offset && !decoder->ended)
		TRY(decode(decoder, frame, decoder->discarded,
			   MIN(offset - decoder->position, DISCARD_SIZE), err));
	return 0;
}

static int decode_at(struct decoder *decoder, const struct source *frame, void *to, size_t len,
		     uint64_t offset, struct ckptfs_error *err)
{
	TRY(seek(decoder, frame, offset, err));
	TRY(decode(decoder, frame, to, len, err));
	if (decoder->position != offset + len)
		return error_set(err, EBADMSG, "%s: truncated: a zstd frame ends before its tensor",
				 frame->name);
	return 0;
}

bool zstd_is_frame(const uint8_t *head, size_t len)
{
	return len >= 4 && !memcmp(head, "\x28\xb5\x2f\xfd", 4);
}

int zstd_read_front(const struct source *frame, void *to, size_t *len, struct ckptfs_error *err)
{
	CLEANUP(decoder_freep) struct decoder *decoder = decoder_new();

	if (!decoder)
		return error_no_memory(err);
	TRY(decode(decoder, frame, to, *len, err));
	*len = decoder->position;
	return 0;
}

static int read_content(const struct source *content, void *to, size_t len, uint64_t offset,
			struct ckptfs_error *err)
{
	struct decoder *decoder = (struct decoder *)content->data;

	return decode_at(decoder, decoder->frame, to, len, offset, err);
}

int zstd_source_open(struct source *content, const struct source *frame, struct ckptfs_error *err)
{
	CLEANUP(decoder_freep) struct decoder *decoder = decoder_new();

	if (!decoder)
		return error_no_memory(err);
	decoder->frame = frame;
	TRY(seek(decoder, frame, UINT64_MAX, err));
	*content = (struct source){ .name = frame->name,
				    .size = decoder->position,
				    .read = read_content,
				    .data = decoder };
	decoder = NULL;
	return 0;
}

int zstd_source_unwrap(const struct source **source, struct source *content,
		       struct ckptfs_error *err)
{
	uint8_t head[4];
	size_t len = MIN(sizeof(head), (*source)->size);

	TRY(source_read(*source, head, len, 0, err));
	if (!zstd_is_frame(head, len))
		return 0;
	TRY(zstd_source_open(content, *source, err));
	*source = content;
	return 0;
}

void zstd_source_close(struct source *content)
{
	decoder_free((struct decoder *)content->data);
}

struct zstd_store {
	struct store store;
	struct item item;
	struct zstd_stores *stores;
	struct zstd_store *next;
};

/*
 * A decoder that waits where its last read ended. Slots are taken by exchange and never waited
 * for, so a forked child loses at worst those that were busy. Outside a taken slot, the other
 * fields are only hints.
 */
struct slot {
	atomic_bool busy;
	_Atomic(const struct zstd_store *) store; /* NULL if its place is of no use */
	_Atomic uint64_t position, used_at;
	struct decoder *decoder;
};

struct zstd_stores {
	_Atomic(struct zstd_store *) first;
	struct slot slots[KEPT_DECODERS];
};

/* Best is the one nearest before the offset, then an idle one, then the longest unused. */
static uint64_t merit(struct slot *slot, const struct zstd_store *store, uint64_t offset)
{
	const struct zstd_store *holds = slot->store;

	if (holds == store && slot->position <= offset)
		return UINT64_MAX - (offset - slot->position);
	return UINT64_MAX / 2 - (holds ? slot->used_at : 0);
}

/* NULL if all are busy. */
static struct slot *take_slot(const struct zstd_store *store, uint64_t offset)
{
	for (;;) {
		struct slot *slots = store->stores->slots, *best = NULL;

		for (struct slot *slot = slots; slot < slots + KEPT_DECODERS; slot++)
			if (!slot->busy &&
			    (!best || merit(slot, store, offset) > merit(best, store, offset)))
				best = slot;
		if (!best || !atomic_exchange(&best->busy, true))
			return best;
	}
}

static int read_fetched(const struct source *source, void *to, size_t len, uint64_t offset,
			struct ckptfs_error *err)
{
	uint64_t begin = source->offset + offset, skip = begin % IO_ALIGN;
	struct span span = { begin - skip, round_up(skip + len, IO_ALIGN), io_scratch(source->io) };

	TRY(io_read(source->io, &span, 1, err));
	memcpy(to, span.data + skip, len);
	return 0;
}

static int decode_with(struct slot *slot, const struct zstd_store *store, struct io *io,
		       const struct span *spans, size_t count, struct ckptfs_error *err)
{
	struct source frame = { store->store.file->path, store->item.length, read_fetched, NULL, io,
				store->item.offset };

	if (!slot->decoder && !(slot->decoder = decoder_new()))
		return error_no_memory(err);
	if (atomic_exchange(&slot->store, NULL) != store)
		rewind_decoder(slot->decoder);
	for (size_t i = 0; i < count; i++)
		TRY(decode_at(slot->decoder, &frame, spans[i].data,
			      MIN(spans[i].length, store->store.size - spans[i].offset),
			      spans[i].offset, err));
	slot->position = slot->decoder->position;
	slot->used_at = now_ns();
	slot->store = slot->position < store->store.size ? store : NULL;
	return 0;
}

static int decode_spans(const struct store *base, struct io *io, const struct span *spans,
			size_t count, struct ckptfs_error *err)
{
	const struct zstd_store *store = base->state;
	struct slot spare = { 0 }, *slot = take_slot(store, spans[0].offset);
	int rc = decode_with(slot ? slot : &spare, store, io, spans, count, err);

	if (slot)
		slot->busy = false;
	decoder_free(spare.decoder);
	return rc;
}

static const struct store_codec codec = {
	.grain = IO_ALIGN, .sequential = true, .compressed = true, .decode = decode_spans
};

struct zstd_stores *zstd_stores_new(void)
{
	return calloc(1, sizeof(struct zstd_stores));
}

void zstd_stores_free(struct zstd_stores *stores)
{
	if (!stores)
		return;
	for (struct zstd_store *store = stores->first, *next; store; store = next) {
		next = store->next;
		free(store);
	}
	for (size_t i = 0; i < KEPT_DECODERS; i++)
		decoder_free(stores->slots[i].decoder);
	free(stores);
}

const struct store *zstd_store_new(struct zstd_stores *stores, const struct item *item,
				   uint64_t size)
{
	struct zstd_store *store = malloc(sizeof(*store));

	if (!store)
		return NULL;
	store_init(&store->store, item->store->file, &codec, item->offset, size);
	store->store.state = store;
	store->item = *item;
	store->stores = stores;
	store->next = atomic_exchange(&stores->first, store);
	return &store->store;
}
