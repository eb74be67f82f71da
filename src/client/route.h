/* Chooses a way for each of a load's requests, and takes it. */
#pragma once

#include "client/load.h"

/*
 * The first finds each target's device and way, and waits for the caller's work. The second fills
 * the targets that are not updated. The caller holds the engine's GPUs.
 */
int load_prepare(struct ckptfs_load *load, struct ckptfs_error *err);
int load_fill(struct ckptfs_load *load, struct ckptfs_error *err);
/* The set of the targets' ways. */
unsigned load_ways(const struct ckptfs_load *load);
