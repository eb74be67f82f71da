/*
 * The files in a `cache_dir`, and the bound on their size. Every process of a user shares them.
 * Each counts with its whole size from when it is made, and those used longest ago make room.
 */
#pragma once

#include "base/options.h"

/* Makes this user's folder in it if need be, and returns a descriptor if that is private. */
int shelf_open(const char *cache_dir, struct ckptfs_error *err);
/* Fails now if that would later. An empty `cache_dir` is none. */
int shelf_check(const char *cache_dir, struct ckptfs_error *err);

/* A descriptor for the file, which is made if there is none; -1 if that fails. */
int shelf_take(int shelf_fd, uint64_t limit, const char *name, uint64_t size);
