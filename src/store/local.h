/* Files behind a descriptor: the choice between the page cache and O_DIRECT, and how to read. */
#pragma once

#include "store/io.h"

/* A ckptfs mount's daemon caches and counts, so reading its files is a plain pread. */
extern const struct backend backend_mount;
extern const struct backend backend_far_mount; /* of a URL */

/* What every back end of such files has. */
/* clang-format off */
#define DESCRIPTOR_CALLS \
	.gap = 64 * KIB, .is_local = true, .find = local_find, .recheck = file_check_place, \
	.expect = local_expect, .open = local_open, .close = local_close, .check = local_check, \
	.read = local_read, .peek = local_peek, .drop_resident = local_drop_resident, \
	.scatter = local_scatter, .read_to_gpu = local_read_to_gpu
/* clang-format on */

int local_find(struct file *file, struct io *io, struct ckptfs_error *err);
void local_expect(struct io *io, const struct file_range *ranges, size_t count);
int local_open(struct io *io, struct ckptfs_error *err);
void local_close(struct io *io);
int local_check(struct io *io, struct ckptfs_error *err);
int local_read(struct io *io, struct ckptfs_error *err);
int local_peek(struct io *io, void *to, size_t len, uint64_t offset, struct ckptfs_error *err);
void local_drop_resident(struct io *io, uint64_t base, struct pages *pages);
int local_scatter(struct io *io, uint64_t offset, struct iovec *parts, int count, bool cold,
		  struct ckptfs_error *err);
int local_read_to_gpu(struct io *io, uint64_t offset, struct gpu *gpu, uint64_t address,
		      uint64_t length, struct ckptfs_error *err);
