/* How diff compares the entries that are no tensors: by the text and bytes that a view shows. */
#pragma once

#include "analyze/diff.h"

/* For the field of that name in a struct diff. */
int judge_values(const struct diff *diff, const struct value *const values[2],
		 struct ckptfs_error *err);
