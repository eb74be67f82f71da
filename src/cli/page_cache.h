/* A checkpoint's files in the kernel's page cache. */
#pragma once

#include "base/error.h"

/* The kernel tells only those who own a file, or may write it. */
#define RESIDENCY_UNKNOWN UINT64_MAX

int page_cache_warm(const char *path, struct ckptfs_error *err);
int page_cache_evict(const char *path, struct ckptfs_error *err);
int page_cache_measure(const char *path, uint64_t *cached, uint64_t *size,
		       struct ckptfs_error *err);
