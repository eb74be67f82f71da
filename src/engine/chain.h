/*
 * Reads a delta's frames. Each is traced down the packs that it is stacked on, to a frame that is
 * stored whole or to a base of another layout. That and the changes above it stay apart, checked
 * and still coded, for a sink to put together.
 */
#pragma once

#include "codec/rank.h"
#include "engine/haul.h"
#include "engine/order.h"
#include "engine/trace.h"

/* Reading a base of another layout is a transfer of its own, within the `outer` one. */
struct chain_reader {
	transfer_fn *run;
	const struct transfer *outer; /* gives the engine and the tally */
	struct io *io;
	struct haul *haul; /* that the frames lie in, or NULL */
};

/*
 * Fills a frame for each trace, in ascending order. `room` is aligned to IO_ALIGN, and as large as
 * the traces' rooms together. No byte may be trusted before io_check().
 */
int chain_fetch(const struct chain_reader *reader, const struct pack *pack,
		const struct trace *traces, size_t count, uint8_t *room, struct frame *frames,
		struct ckptfs_error *err);

/* As a codec's `decode`, for a store that has a base. */
int chain_decode(const struct chain_reader *reader, const struct store *store,
		 const struct span *spans, size_t count, struct ckptfs_error *err);

/*
 * Fills ascending spans of a pack's data with what the base's tensors hold for its matched
 * extents, and the rest with zeros. It needs no `io`.
 */
int chain_read_base(const struct chain_reader *reader, const struct catalog *base,
		    const struct extents *extents, const struct span *spans, size_t count,
		    struct ckptfs_error *err);
