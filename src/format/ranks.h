/*
 * A save in which each rank describes its own files, so that names repeat. What the ranks hold of
 * a name is joined if every copy is the same. Otherwise each rank's is listed as NAME@rankN, and
 * nothing as NAME.
 */
#pragma once

#include "format/compare.h"

/* Of an item up to this size, all is fetched ahead of a comparison; of a larger one, the end. */
#define SMALL_ITEM (64 * KIB)

/* What a later rank has of a tensor or else of a value. */
struct repeat {
	struct tensor *tensor;
	struct value *value;
	unsigned long rank;
	size_t first, end; /* the tensor's chunks */
	struct item blob;  /* the value's; without a store, it is the lowest rank's */
};

/* Where a rank's new entries and its repeats begin. */
struct turn {
	unsigned long rank;
	size_t tensors, values, repeats;
};

struct ranks {
	struct catalog *catalog;
	unsigned long rank; /* whose entries are being added */
	/* 1 if two chunks of one box hold the same. `tensor` is NULL for the items of a value. */
	int (*match)(struct ranks *ranks, const struct tensor *tensor, const struct chunk *lowest,
		     const struct chunk *own, struct ckptfs_error *err);
	struct comparer comparer; /* for `match` */
	struct table memo;	  /* likewise */
	/* for format/settle.h */
	ARRAY(struct repeat) repeats;
	ARRAY(struct turn) turns;
	struct table differing;
};

void ranks_free(struct ranks *ranks);

/* Call it before each rank's entries, from the lowest rank up. */
int ranks_begin(struct ranks *ranks, unsigned long rank, struct ckptfs_error *err);

/* These two take a NULL `ranks` too. This gives the tensor to add the rank's chunks to. */
int ranks_add_tensor(struct ranks *ranks, struct catalog *catalog, const char *where,
		     const char *name, size_t len, enum ckptfs_dtype dtype, int ndim,
		     const int64_t *shape, struct tensor **out, struct ckptfs_error *err);
/* If a lower rank has the name, this value is known to differ. */
int ranks_add_value(struct ranks *ranks, struct catalog *catalog, const char *where,
		    const char *name, size_t len, struct value **out, struct ckptfs_error *err);
/* The rank has a lower rank's value too: in a blob to compare or, with no `blob`, the same. */
int ranks_repeat_value(struct ranks *ranks, struct value *value, const struct item *blob,
		       struct ckptfs_error *err);

/* After the last rank: compares the copies, and ends the turns with one that only marks the end. */
int ranks_compare(struct ranks *ranks, struct ckptfs_error *err);
bool ranks_differ(const struct ranks *ranks, const char *name, size_t len);
/* Appends NAME@rankN. */
int name_after_rank(struct buf *own, const char *name, size_t len, unsigned long rank,
		    struct ckptfs_error *err);
