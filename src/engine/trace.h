/* Follows a frame of a delta down the packs that it is stacked on, by their tables alone. */
#pragma once

#include "format/pack/delta.h"

struct trace {
	uint64_t number;
	/* What the changes are added to. */
	enum footing {
		ON_FRAME,	/* a frame of the pack under the last of them */
		ON_TENSORS,	/* what the tensors of its base hold */
		ON_DESTINATION, /* what an earlier load has left */
	} footing;
	uint32_t depth;		     /* the number of frames of changes */
	uint32_t room, changes_room; /* in bytes, for the footing and for them */
};

static inline uint64_t trace_room(const struct trace *trace)
{
	return (uint64_t)trace->room + trace->changes_room;
}

/* Stops at the checkpoint whose id is `since`, unless that is 0. Opens bases as it needs them. */
int chain_trace(const struct pack *pack, uint64_t number, uint64_t since, struct trace *trace,
		struct ckptfs_error *err);
