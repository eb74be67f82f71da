/* Files that the caller names one by one, read as one checkpoint. */
#pragma once

#include "format/reader.h"

/* The first tensor of a name is kept. A file that has a later one is added to `repeating`. */
int list_scan(struct catalog *catalog, const struct format *format, const struct string_list *paths,
	      struct string_list *repeating, struct ckptfs_error *err);

/* Once the options are applied: refuses such a file if one of its copies differs. */
int list_check_repeats(const struct catalog *catalog, const struct format *format, const char *path,
		       struct ckptfs_error *err);
