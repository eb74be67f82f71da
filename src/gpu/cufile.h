/*
 * GPUDirect Storage through libcufile, which is loaded when first needed. Without the hardware it
 * silently reads into host memory and copies, so a read that succeeds proves nothing.
 */
#pragma once

#include "base/error.h"

struct cufile;
struct gpu;
struct gpus;

/*
 * Registers a descriptor. -ENOTSUP without a working libcufile. Leaves `*out` NULL if the library
 * refuses this file.
 */
int cufile_open(struct gpu *gpu, int fd, struct cufile **out, struct ckptfs_error *err);
void cufile_close(struct cufile *file);
/* Whether the library is configured never to fall back, so that its reads are real DMA. */
bool cufile_is_real(const struct cufile *file);
/* Reads a range into device memory. False if that failed, perhaps after writing some of it. */
bool cufile_read(struct cufile *file, struct gpu *gpu, uint64_t address, uint64_t length,
		 uint64_t offset);

/* For gpus_close(): stops the library, if it was started. */
void gpus_close_cufile(struct gpus *gpus);
