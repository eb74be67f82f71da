/* What a tensor's values are like: their range, their spread, and any NaN or Inf. */
#pragma once

#include "analyze/census.h"
#include "base/buf.h"
#include "catalog/catalog.h"
#include "engine/engine.h"

struct bad_chunk {
	const struct chunk *chunk;
	uint64_t nans, infs;
};

struct stats {
	struct census values;
	ARRAY(struct bad_chunk) bad; /* the chunks that hold NaN or Inf */
};

struct stats_list {
	struct stats *items; /* one for each tensor; see stats_of() */
	size_t count;
};

/* Reads every tensor, and adds their size to the total of `progress`, which may be NULL. */
int stats_measure(struct engine *engine, const struct catalog *catalog, struct progress *progress,
		  struct stats_list *list, struct ckptfs_error *err);
void stats_list_free(struct stats_list *list);

static inline const struct stats *stats_of(const struct stats_list *list,
					   const struct tensor *tensor)
{
	return &list->items[tensor->tied_to->index];
}

#define STATS_FIGURES 4

struct figure {
	const char *name;
	long double value; /* NaN if the tensor has no finite value */
	bool integer;
};

/* The minimum, maximum, mean and standard deviation. */
void stats_figures(const struct tensor *tensor, const struct stats *stats,
		   struct figure figures[STATS_FIGURES]);

/* Appends "2 NaN and 1 Inf in chunk BOX of FILE". */
void stats_describe_chunk(const struct tensor *tensor, const struct bad_chunk *bad,
			  struct buf *out);

/* Reads the whole tensor and appends the text of stats/FQN. `progress` may be NULL. */
int stats_text(struct engine *engine, const struct catalog *catalog, const struct tensor *tensor,
	       struct progress *progress, struct buf *out, struct ckptfs_error *err);
