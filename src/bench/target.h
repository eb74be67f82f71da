/* One place under test: a file, and the host or GPU memory that it is read to and written from. */
#pragma once

#include "engine/transfer.h"
#include "write/output.h"

/* Set `path` and `device`, and zero the rest. */
struct target {
	const char *path; /* a file, which is only read, or a folder */
	int device;	  /* a CUDA ordinal, or negative for host memory */
	bool is_folder;
	uint64_t size;
	struct output output;	 /* the temporary file in a folder */
	struct catalog *catalog; /* the file, as one tensor of bytes */
	struct bytes bytes;

	/* Byte i of the file belongs at address + i % window. */
	uint64_t address, window;
	struct gpus *gpus;
	struct gpu *gpu; /* NULL for host memory */
	uint8_t *host;	 /* the window itself, or pinned memory on the way to it */
	uint64_t host_size;
	bool pinned;
};

/* The target covers `size` bytes, or all of a smaller file, in at most `memory` bytes. */
int target_open(struct target *target, uint64_t size, uint64_t memory, struct ckptfs_error *err);
/* Removes the temporary file. */
void target_close(struct target *target);

/* Replaces a folder's temporary file with an empty one, and gives it a catalog once written. */
int target_begin_file(struct target *target, bool direct, struct ckptfs_error *err);
int target_end_file(struct target *target, struct ckptfs_error *err);
/* Takes the file out of the page cache. */
int target_evict(const struct target *target, struct ckptfs_error *err);

/* Copies between host memory and the GPU's window, at offset `at` in it, and waits. */
int target_copy(const struct target *target, enum gpu_direction direction, void *host, uint64_t at,
		uint64_t length, struct ckptfs_error *err);
/* Fills the window with noise that no storage can compress; another for each seed. */
int target_fill(const struct target *target, uint64_t seed, struct ckptfs_error *err);
/* -EIO unless the window holds this range of the file, as plain reads give it. */
int target_validate(const struct target *target, uint64_t offset, uint64_t length,
		    struct ckptfs_error *err);
