/* The files of a DeepSpeed step, as far as their names tell. */
#pragma once

#include "format/folder.h"

/* Each list is in rank order, and relative to the catalog's folder. */
struct step_files {
	char *folder; /* "", or the step's own with a slash */
	struct string_list models, optimizers;
	bool partitions_weights; /* ZeRO-3, where each rank has model states */
	bool is_universal;
};

void step_files_free(struct step_files *files);

/* A probe_folder. It takes a step's own folder, or the Trainer's around it. */
int step_probe(const struct listing *folder, struct string_list *members, struct ckptfs_error *err);
/* Sorts out the members, and refuses a gap among the ranks. */
int step_files_find(const struct catalog *catalog, const struct string_list *members,
		    struct step_files *files, struct ckptfs_error *err);

/* Lists a folder under the catalog's, if its guard allows. `out` has no path. */
int step_list(const struct catalog *catalog, const char *name, struct listing *out,
	      struct ckptfs_error *err);
/* The names of the files that a rank should have saved are patterned on `like`. */
int step_lacks_rank(const struct catalog *catalog, size_t rank, const char *like,
		    struct ckptfs_error *err);
