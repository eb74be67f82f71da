/* A pickled value as text: JSON for plain data, and Class(arguments){state} for anything else. */
#pragma once

#include "parse/pickle.h"

/*
 * Through its memo a small pickle can stand for a vast tree. Whoever walks one spends from this
 * allowance: a fixed cost for each object visited, and another for each byte of text made.
 */
struct allowance {
	int64_t left;
};

struct allowance allowance_of(const struct pickle *pickle);
/* Pays for one object. These errors give only the cause. */
int allowance_spend(struct allowance *allowance, size_t text_len, struct ckptfs_error *err);
int pickle_check_depth(int depth, struct ckptfs_error *err);

/*
 * Whether a value's text gives all of it when it is read as JSON, but for the class of an empty
 * dict, which flattening keeps for no dict. Call it after pickle_text().
 */
bool pickle_is_json(const struct pickle *pickle, pickle_ref ref);
/* Whether such a text has a part that only describes something, such as an object. */
bool pickle_text_describes(const char *text, size_t len);

int pickle_text(const struct pickle *pickle, pickle_ref ref, struct allowance *allowance,
		struct buf *out, struct ckptfs_error *err);
