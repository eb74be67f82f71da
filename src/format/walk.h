/* Finds the checkpoints of a tree. */
#pragma once

#include "format/survey.h"

/* Calls `visit` for each checkpoint at or under `path`, in step order: step9 before step10. */
int format_walk(const char *path, int (*visit)(void *arg, const char *path, struct ckptfs_error *),
		void *arg, struct ckptfs_error *err);

/* The same for a caller that accounts for everything in the tree. The last two may be NULL. */
struct walker {
	int (*visit)(void *arg, const char *path, struct ckptfs_error *err);
	/* Takes each folder before its own checkpoint, if it has one, whose files are `members`. */
	int (*list)(void *arg, const struct listing *folder, const struct string_list *members,
		    struct ckptfs_error *err);
	/* Takes what is passed over. `code` is the errno if it could not be looked at, else 0. */
	int (*skip)(void *arg, const char *path, int code, struct ckptfs_error *err);
	void *arg;
};

int walker_run(const struct walker *walker, const char *path, struct ckptfs_error *err);
