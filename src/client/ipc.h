/* Has a mount's daemon write straight into the caller's allocations. */
#pragma once

#include "client/link.h"
#include "client/load.h"

/*
 * Fills the targets whose way this is. -ENODEV if the daemon cannot. With `release`, a success also
 * lets it give back its GPU memory.
 */
int load_by_ipc(struct ckptfs_load *load, struct link *link, bool release,
		struct ckptfs_error *err);
