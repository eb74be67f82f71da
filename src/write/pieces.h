/*
 * Each thing that is added to a writer becomes a piece: a range of the pack's address space, and
 * the place from which to fill it.
 */
#pragma once

#include "catalog/catalog.h"
#include "gpu/gpu.h"
#include "store/pages.h"

/* What one thread fills, codes and writes at a time. */
#define BATCH_SIZE BLOCK_SIZE_BYTES
#define BATCH_FRAMES (BATCH_SIZE / FRAME_SIZE)

/* A box of a catalog's tensor or, without a catalog, bytes in memory. Unused fields are zero. */
struct origin {
	const struct catalog *catalog;
	const struct tensor *tensor;
	const int64_t *start, *size;
	const void *data;
	enum ckptfs_memory memory;
	bool steady; /* as for ckptfs_writer_add_steady() */
};

struct piece {
	uint64_t offset, size;
	enum ckptfs_dtype dtype;
	struct origin origin;
	struct gpu *gpu; /* found when writing begins */
};

struct pieces {
	struct piece *items;
	size_t count, capacity;
};

/* Puts them in order, finds their devices, and waits for the work queued there. */
int pieces_prepare(struct pieces *pieces, struct gpus *gpus, const struct caller_streams *streams,
		   struct ckptfs_error *err);
/* The first that ends after `offset`, once they are in order. */
const struct piece *pieces_after(const struct pieces *pieces, uint64_t offset);
