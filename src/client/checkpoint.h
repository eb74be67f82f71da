/* The handle behind ckptfs.h. */
#pragma once

#include "engine/transfer.h"

struct ckptfs {
	struct catalog *catalog;
	_Atomic(struct catalog *) source; /* of a mount, once a load has gone around it */
	/* private */
	struct engine_settings settings;
	_Atomic(struct process_engine *) current;
};

DEFINE_CLEANUP(struct ckptfs, ckptfs_close)

/* The handle's engine in this process; a forked child gets one of its own. */
int checkpoint_engine(struct ckptfs *ckpt, struct engine **out, struct ckptfs_error *err);
/* -ENOENT for an index out of range. */
int checkpoint_tensor(const struct ckptfs *ckpt, size_t index, const struct tensor **out,
		      struct ckptfs_error *err);
