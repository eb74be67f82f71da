/* Writing tensors from memory as one safetensors file, by the pack writer's batches. */
#pragma once

#include "write/writer.h"

/*
 * In place of ckptfs_writer_finish(), for a writer that does not compress and was given only whole
 * tensors. The format cannot share bytes, so a tied tensor is written under each of its names.
 */
int writer_finish_safetensors(struct ckptfs_writer *writer, ckptfs_progress_fn progress, void *arg,
			      struct ckptfs_error *err);
