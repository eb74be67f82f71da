/*
 * Fills memory that legacy IPC cannot export (VMM, memory pools). The daemon uploads into an
 * exportable buffer, and this process copies on from there, which costs next to nothing on the
 * device. Each filling costs about 3 ms, and several buffers at once only get in one another's way
 * in the driver, so there is one, sized to the load.
 */
#pragma once

#include "client/link.h"
#include "client/load.h"

/* Fills the targets whose way this is. -ENODEV if the daemon cannot. */
int load_by_bounce(struct ckptfs_load *load, struct link *link, struct ckptfs_error *err);
