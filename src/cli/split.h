/* --ways N --split GLOB=DIM: how tensors are cut between ranks. */
#pragma once

#include "catalog/catalog.h"
#include "cli/args.h"

#define SPLIT_FLAGS                                                                              \
	{ "ways", 0, "N", "the number of ranks" },                                               \
	{                                                                                        \
		"split", 0, "GLOB=DIM", "cut matching tensors along DIM; the first match counts" \
	}

struct split {
	int64_t ways; /* 1 without the flags */
	int *dims;    /* by tensor index: the dimension to cut, or -1 */
};

/* A glob that matches nothing, or a dimension that a matching tensor lacks, is an error. */
int split_parse(struct split *split, const struct args *args, const struct catalog *catalog,
		struct ckptfs_error *err);
/* One rank's part of a tensor: all of it, if it is not cut. */
void split_box(const struct split *split, const struct tensor *tensor, int64_t rank,
	       struct box *box);
void split_free(struct split *split);
