#include "engine/trace.h"

int chain_trace(const struct pack *pack, uint64_t number, uint64_t since, struct trace *trace,
		struct ckptfs_error *err)
{
	const struct pack_frame *frame;

	*trace = (struct trace){ .number = number, .room = FRAME_SIZE };
	for (; (frame = pack_frame_at(pack, number))->codec == PACK_CHANGES; pack = pack->below) {
		TRY(pack_check_changes(pack, number, err));
		trace->depth++;
		trace->changes_room += pack_frame_length(frame);
		if (since && pack->header.base_id == since) {
			trace->footing = ON_DESTINATION;
			trace->room = 0;
			return 0;
		}
		TRY(delta_open_base(pack->packs, err));
		if (number >= pack->stacked) {
			trace->footing = ON_TENSORS;
			return 0;
		}
	}
	if (frame->codec == PACK_RANKS)
		trace->room =
			MIN(round_up(pack_frame_length(frame), IO_ALIGN) + IO_ALIGN, FRAME_SIZE);
	return 0;
}
