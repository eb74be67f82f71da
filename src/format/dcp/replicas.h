/* Entries that several ranks hold, in a DCP checkpoint with metadata for each rank. */
#pragma once

#include "format/format.h"
#include "format/reader.h"

/* A later rank's item of a value or scalar that the catalog has from a lower rank. */
struct dcp_repeat {
	const struct tensor *scalar; /* NULL for a value */
	const struct value *value;
	struct item item;
	unsigned long rank;
	bool must_match;
};

struct dcp_ranks {
	unsigned long rank; /* whose metadata is being read */
	size_t steps;	    /* how many step counters it has repeated so far */
	ARRAY(struct dcp_repeat) repeats;
	struct comparer comparer;
};

static inline void dcp_ranks_free(struct dcp_ranks *ranks)
{
	free(ranks->repeats.items);
	comparer_close(&ranks->comparer);
}

/* Notes the current rank's item of a scalar or else of a value. */
int dcp_note_repeat(struct dcp_ranks *ranks, const struct tensor *scalar, const struct value *value,
		    const struct item *item, struct ckptfs_error *err);
/*
 * Lists each noted item that differs from the lowest rank's as NAME@rankN, after all other entries.
 * -EINPROGRESS if it is one of its rank's first step counters.
 */
int dcp_add_own_entries(struct catalog *catalog, struct dcp_ranks *ranks, struct ckptfs_error *err);

/* Marks the tensor as disputed if its last chunk, like its first, is all of it and they differ. */
int dcp_compare_replicas(struct dcp_ranks *ranks, struct tensor *tensor, struct ckptfs_error *err);
/* Refuses a disputed tensor, unless the options have left it out. */
int dcp_check_disputes(const struct catalog *catalog, struct ckptfs_error *err);
