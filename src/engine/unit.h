/* A worker's part in a transfer: one block at a time, from its store to its destinations. */
#pragma once

#include "engine/transfer.h"
#include "engine/upload.h"
#include "plan/plan.h"

struct worker {
	const struct transfer *transfer;
	const struct plan *plan;
	struct io *io;
	struct uploader uploader;
	struct tally tally; /* not yet added to the transfer's */
};

int unit_run(struct worker *worker, const struct unit *unit, struct ckptfs_error *err);
