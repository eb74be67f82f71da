/*
 * What earlier loads left in their destinations, and the loads that go on from there. Such a load
 * updates in place what it can, checks the rest, and only then writes.
 */
#pragma once

#include "client/load.h"

/* Runs a load that has marks. */
int load_marked(struct ckptfs_load *load, struct ckptfs_error *err);
