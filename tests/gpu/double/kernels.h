/* The kernels' work on one frame, run after run on the host, with the headers that they compile. */
#pragma once

#include "gpu/kernels.h"

/* Finds each word's place by counting, as a lane of the kernel does. Returns their width. */
static inline uint32_t apply_as_kernel(const uint8_t *changes, uint32_t length, uint8_t *data)
{
	uint32_t width = 0;

	for (const uint8_t *end = changes + length; changes < end;) {
		const struct changes_head *head = (const struct changes_head *)changes;
		const struct changes_layout layout = changes_layout_of(head);
		struct changes_place next = { 0 };

		width = head->width;
		for (uint32_t word = 0; word < layout.mark_words; word++) {
			struct changes_place place = next;

			changes_skip(changes, &layout, &next,
				     count_ones(changes_marks(changes, word)));
			for (uint32_t slice = 0; slice < KERNEL_SLICES; slice++)
				apply_slice(changes, &layout, word, place, slice, KERNEL_SLICES,
					    data);
		}
		changes += layout.length;
	}
	return width;
}

/* Finds each run's place by counting, as a thread of the kernel does. */
static inline void decode_as_kernel(const uint8_t *frame, uint8_t data[FRAME_SIZE])
{
	const struct rank_head *head = (const struct rank_head *)frame;
	const struct rank_layout layout = rank_layout_of(head);
	const uint32_t width = head->format.width;
	struct rank_place next = { 0 };

	memset(data, 0, FRAME_SIZE);
	for (word32 *run = (word32 *)data; next.at[0] < head->count; run += RANK_RUN_WORDS) {
		struct rank_place place = next;
		uint32_t mine = RANK_RUN / width;

		for (int r = 0; r < RANK_ROUNDS; r++) {
			next.at[r] += mine;
			mine = rank_count_asks(frame + layout.round[r], place.at[r], mine);
		}
		next.at[RANK_ROUNDS] += mine;
		rank_decode_run(frame, &layout, &place, width, run);
	}
}
