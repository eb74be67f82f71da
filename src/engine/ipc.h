/* The daemon's side of a load over CUDA IPC. */
#pragma once

#include "engine/transfer.h"

/*
 * The daemon's transfer into other processes' GPU memory: request i goes to buffers[i], and its
 * `address` and `gpu` are ignored. Trusts neither. -ENODEV if the caller must upload for itself.
 * With `release`, lets go of the GPUs before returning, even when there are no requests.
 */
int transfer_run_imported(const struct transfer *transfer, const struct ckptfs_ioc_buffer *buffers,
			  bool release, struct ckptfs_error *err);
