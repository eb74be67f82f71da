/* The rename option: PATTERN=REPLACEMENT, with a POSIX extended regular expression. */
#pragma once

#include <regex.h>

#include "base/error.h"

struct rename {
	regex_t pattern;
	const char *replacement; /* in the text that it was parsed from; NULL until then */
};

int rename_parse(struct rename *rename, const char *text, struct ckptfs_error *err);
void rename_free(struct rename *rename);

/* If the pattern matches, appends the name with every match replaced, and returns true. */
bool rename_apply(const struct rename *rename, const char *name, size_t len, struct buf *out);
