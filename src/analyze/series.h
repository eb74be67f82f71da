/* Files that are numbered by rank or by shard, and what their names tell of any that are lost. */
#pragma once

#include "format/format.h"

/*
 * Appends a sentence for each set with a gap to `gaps`, and to `doubts` for each set of `members`
 * whose names do not tell where it ends.
 */
int series_check(const struct listing *folder, const struct string_list *members,
		 struct string_list *gaps, struct string_list *doubts, struct ckptfs_error *err);
