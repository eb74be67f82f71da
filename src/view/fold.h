/* Folds repeated layers into one row, such as layers.{0..31}.bias. */
#pragma once

#include "base/arena.h"
#include "base/buf.h"
#include "base/table.h"

/* A list of more rows than this is long enough to fold. */
#define FOLD_ABOVE 40
#define FOLD_NUMBERS 4

struct fold_group {
	size_t index;	     /* in fold.groups */
	size_t first, count; /* how many names were added before its first; how many it has */
	/* private */
	const char *name;
	size_t name_len;
	uint32_t low[FOLD_NUMBERS], high[FOLD_NUMBERS];
};

/* Zero is an empty one. */
struct fold {
	ARRAY(struct fold_group *) groups; /* in the order of their first names */
	/* private */
	size_t added;
	struct table keys;
	struct arena arena;
	struct buf key;
};

/*
 * Puts a name, which must outlive the fold, with those that have the same `kind` bytes and differ
 * from it only in numbers between dots. Returns their group, or NULL when out of memory.
 */
struct fold_group *fold_add(struct fold *fold, const char *name, size_t len, const void *kind,
			    size_t kind_len);
/* Appends the group's name. Numbers that vary are {LOW..HIGH}, or * if some are left out. */
void fold_name(const struct fold_group *group, struct buf *out);
void fold_free(struct fold *fold);
