/* The rank code. Any bytes are tried as a frame, then mended into a sound one, then encoded. */
#include "../gpu/double/kernels.h"
#include "base/util.h"
#include "codec/rank.h"
#include "fuzz.h"

static _Alignas(FRAME_ALIGN) uint8_t filled[2 * FRAME_SIZE], coded[FRAME_SIZE], plain[FRAME_SIZE];

/* In buffers of the exact sizes, so that the sanitizer sees one byte too many. */
static void decode_if_sound(const uint8_t *bytes, size_t length, const uint8_t *wanted)
{
	const struct rank_head *head = (const struct rank_head *)bytes;
	AUTO_FREE uint8_t *frame = memcpy(malloc(length + !length), bytes, length);
	AUTO_FREE uint8_t *data = NULL;
	uint32_t size;

	if (!rank_is_sound(frame, length, FRAME_SIZE)) {
		if (wanted)
			abort();
		return;
	}
	size = head->count * head->format.width;
	data = malloc(size);
	rank_decode(frame, data, size);
	decode_as_kernel(frame, plain);
	if (memcmp(data, plain, size) != 0 || (wanted && memcmp(data, wanted, size) != 0))
		abort();
}

static uint32_t mend(struct rank_head *head)
{
	head->format.width = 1 << head->format.width % 3;
	head->format.extra_bits %= 5;
	head->has_low &= head->format.width == 4;
	/* Most frames are short, which tries many more of them. */
	head->count =
		(head->reserved == 1 ? head->count % 16 + 1 : 1) * FRAME_GRAIN / head->format.width;
	memset(head->asks, 0, sizeof(head->asks));
	for (int r = 0; r < RANK_ROUNDS; r++) {
		struct rank_layout layout = rank_layout_of(head);

		head->asks[r] = (uint16_t)rank_count_asks(
			filled + layout.round[r], 0, 4 * (layout.round[r + 1] - layout.round[r]));
	}
	return MIN(rank_layout_of(head).length, sizeof(filled));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct rank_head *head = (struct rank_head *)filled;
	uint32_t length, bytes;

	if (!size || size > FRAME_SIZE)
		return 0;
	for (size_t at = 0; at < sizeof(filled); at += size)
		memcpy(filled + at, data, MIN(size, sizeof(filled) - at));
	decode_if_sound(filled, size, NULL);
	decode_if_sound(filled, mend(head), NULL);
	bytes = head->count * head->format.width;
	length = rank_encode(head->format, filled, bytes, coded);
	if (length != rank_encode_plainly(head->format, filled, bytes, plain) ||
	    memcmp(coded, plain, length) != 0)
		abort();
	if (length)
		decode_if_sound(coded, length, filled);
	return 0;
}
