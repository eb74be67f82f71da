/*
 * Reads a pickle as data. Nothing is imported or called: a class, and whatever is built from it,
 * stays a description.
 */
#pragma once

#include "parse/pickle_objects.h"
#include "store/source.h"

/* Reads the pickle that begins at `offset` and ends within `limit` bytes. */
int pickle_read(struct pickle *pickle, const struct source *source, uint64_t offset, uint64_t limit,
		struct ckptfs_error *err);
void pickle_free(struct pickle *pickle);
