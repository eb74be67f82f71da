/* A benchmark's results, for people and for programs. `tuning` may be NULL. */
#pragma once

#include "bench/tune.h"

/* `look` is a set of enum columns_look. */
int report_text(const struct bench *bench, const struct tuning *tuning, unsigned look,
		struct buf *out, struct ckptfs_error *err);
void report_json(const struct bench *bench, const struct tuning *tuning, struct buf *out);
