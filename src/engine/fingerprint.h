/* Fingerprints of destinations, taken where they lie, to tell later whether they have changed. */
#pragma once

#include "engine/engine.h"
#include "plan/request.h"

struct fingerprint {
	uint64_t sum; /* 0 where a GPU cannot take it */
	/*
	 * Host memory that holds one stretch of a pack's data is summed in that pack's frames, so
	 * the checksums of raw ones can stand for their bytes.
	 */
	bool is_framed;
	uint64_t start; /* of that stretch */
};

/*
 * Takes one for each request that a load from these packs has just served, without a cast or a
 * `length`. The caller holds the engine's GPUs.
 */
int fingerprints_take(struct engine *engine, const struct catalog *catalog,
		      const struct request *requests, size_t count, struct fingerprint *prints,
		      struct ckptfs_error *err);
/* Replaces the sums of such ones with those of what the destinations hold now. */
int fingerprints_retake(struct engine *engine, const struct request *requests, size_t count,
			struct fingerprint *prints, struct ckptfs_error *err);
