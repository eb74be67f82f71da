/*
 * A name is the keys of a nested state dict, joined by dots. Its nesting is the text that undoes
 * that: a step for each key, such as "sis" for ["state"][0]["exp_avg"]. docs/pack-format.md has
 * the grammar. Steps are matched from the name's end, so a nesting still holds once a prefix is
 * stripped, and entries that lie alike share one.
 */
#pragma once

#include "base/buf.h"
#include "base/options.h"
#include "catalog/catalog.h"

enum step {
	STEP_STRING = 's',
	STEP_INTEGER = 'i',
	STEP_UNTYPED = 'k', /* only the key's text is known */
	STEP_PICKLED = 'p',
	STEP_LIST = 'l',
	STEP_TUPLE = 't',
};

/* What a tensor was, if not a plain one of PyTorch. */
enum guise {
	GUISE_NONE,
	GUISE_NUMPY = 'N',
	GUISE_WITH_GRAD = 'G',
	GUISE_PARAMETER = 'P',
	GUISE_FROZEN_PARAMETER = 'F',
};

/* The whole name is one string. */
#define FLAT_NESTING "s"

/* Appends a step that stands for `len` bytes of the name. `pickle` is for STEP_PICKLED. */
void nesting_add_step(struct buf *nesting, enum step step, const struct buf *pickle,
		      const char *text, size_t len);
/* Says that the next step's container is what this pickle makes, or of the class that it names. */
void nesting_add_class(struct buf *nesting, const struct buf *pickle);
/* Says how many items without tensors come right before the last step's, which has some. */
void nesting_add_passed(struct buf *nesting, size_t count);
/* Ends a tensor's nesting. */
void nesting_add_guise(struct buf *nesting, enum guise guise);

/* Whether the name's first dot ends a key, and is not part of one. `nesting` may be NULL. */
bool nesting_splits_first_dot(const char *nesting, const char *name);

#define MAX_NESTING_KEYS 128

struct nesting_key {
	const char *text; /* its part of the name */
	size_t len;
	int64_t place; /* in a list or tuple, or -1 */
};

/* Cuts a name into its keys, outermost first, and counts them: 0 if unknown or too many. */
size_t nesting_split(const char *nesting, const char *name, size_t len,
		     struct nesting_key keys[MAX_NESTING_KEYS]);

/* Gives the catalog's own copy. */
int catalog_keep_nesting(struct catalog *catalog, const char *text, size_t len, const char **out,
			 struct ckptfs_error *err);

/* Strips each prefix in turn from the names in `catalog->versions`. */
void versions_strip(struct catalog *catalog, const struct string_list *prefixes);

/* The entries that a stored list of nestings speaks of, in order. NULL is one to pass over. */
struct entry_order {
	struct tensor **tensors;
	struct value **values;
	size_t tensor_count, value_count;
};

/*
 * The nestings and kinds of all entries, and the modules' versions, as packs and mounts store them.
 * It appends nothing if none is known. Running out of memory is left in `out`.
 */
void nestings_put(struct buf *out, const struct catalog *catalog);
/* `where` is the file to blame. An entry that has a nesting keeps it. */
int nestings_take(struct catalog *catalog, const char *where, const char *data, size_t len,
		  const struct entry_order *order, struct ckptfs_error *err);
