/* Shapes and offsets as text. */
#pragma once

#include "base/buf.h"

/* Appends the terms with `separator` between them. */
void add_terms(struct buf *out, int count, const int64_t *terms, const char *separator);
