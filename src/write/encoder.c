#include "write/encoder.h"

#include "codec/differ.h"

void encoder_free(struct encoder *encoder)
{
	free(encoder->ranks);
	free(encoder->changes);
	planes_free(encoder->planes);
}

/* Nearly all exponents are among three, as in constant and sparse tensors, which suit zstd. */
static bool is_monotonous(const struct rank_head *head)
{
	return head->asks[0] < head->count / 16;
}

/* No GPU decodes planes, and a processor is slow to, so they must save a further quarter. */
static int try_planes(struct encoder *encoder, const struct draft *draft, struct stored_frame *best)
{
	const uint8_t *stored;
	int length;

	if (!encoder->planes && !(encoder->planes = planes_new()))
		return -ENOMEM;
	length = planes_encode(encoder->planes, draft->data, draft->size,
			       changes_width_of(draft->dtype), &stored);
	TRY(length);
	if ((uint32_t)length <= best->length - best->length / 4)
		*best = (struct stored_frame){ stored, length, PACK_PLANES };
	return 0;
}

int encoder_encode(struct encoder *encoder, const struct draft *draft, struct stored_frame *out)
{
	struct rank_format format = rank_format_of(draft->dtype);
	uint32_t length;

	*out = (struct stored_frame){ draft->data, draft->used, PACK_RAW };
	if (!format.width)
		return try_planes(encoder, draft, out);
	if (!encoder->ranks && !(encoder->ranks = aligned_alloc(FRAME_ALIGN, FRAME_SIZE)))
		return -ENOMEM;
	length = draft->ranked ? *draft->ranked :
				 rank_encode(format, draft->data, draft->used, encoder->ranks);
	if (!length)
		return 0;
	*out = (struct stored_frame){ draft->ranked ? draft->data : encoder->ranks, length,
				      PACK_RANKS };
	if (!is_monotonous((const struct rank_head *)out->data))
		return 0;
	if (draft->ranked) {
		out->data = memcpy(encoder->ranks, draft->data, length);
		rank_decode(encoder->ranks, draft->data, draft->size);
	}
	return try_planes(encoder, draft, out);
}
