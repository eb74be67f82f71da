/* Fingerprints of destinations, taken where they lie, to tell later whether they have changed. */
#pragma once

#include "engine/engine.h"
#include "plan/request.h"

/*
 * Gives a sum for each checked request without a `length`. It depends on the destination's address,
 * and is 0 where a GPU cannot take it. The caller holds the engine's GPUs.
 */
int fingerprint_requests(struct engine *engine, const struct request *requests, size_t count,
			 uint64_t *sums, struct ckptfs_error *err);
