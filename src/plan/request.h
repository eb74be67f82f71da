/* What a caller wants: a box of a tensor at a place in memory. */
#pragma once

#include "catalog/catalog.h"

struct gpu;

/* Zero is the default of each optional field. The arrays belong to the caller. */
struct request {
	const struct tensor *tensor;
	const int64_t *start, *size; /* both NULL for the whole tensor */
	enum ckptfs_dtype dtype;     /* any that convert_supported() allows */
	const int64_t *strides;	     /* in bytes; NULL for row-major without gaps */
	/*
	 * Without strides, a non-zero `length` picks that many bytes of the result, from `skip` on,
	 * and puts the first of them at `address`. Neither needs alignment.
	 */
	uint64_t skip, length;
	uint64_t address;
	struct gpu *gpu; /* NULL for host memory */
};

struct request_size {
	uint64_t bytes; /* that it writes */
	uint64_t reach; /* from `address` to the end of the last of them */
};

/* -EINVAL for a box outside the tensor, an impossible cast, or bad strides. `size` may be NULL. */
int request_check(const struct catalog *catalog, const struct request *request,
		  struct request_size *size, struct ckptfs_error *err);

/* The same for a request from a user, who may cast but not widen. */
int request_check_user(const struct catalog *catalog, const struct request *request,
		       struct request_size *size, struct ckptfs_error *err);

/* A checked request with its defaults filled in. */
struct request_shape {
	struct box box;
	enum ckptfs_dtype dtype;
	uint64_t cell_size;		  /* of a stored cell, once converted */
	int64_t strides[CKPTFS_MAX_DIMS]; /* between stored cells, once converted */
};

void request_shape(const struct request *request, struct request_shape *shape);
