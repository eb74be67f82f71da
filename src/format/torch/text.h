/* A pickled value as text: JSON for plain data, and Class(arguments){state} for anything else. */
#pragma once

#include "catalog/catalog.h"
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

/* 1 if the text leaves out a part, as it does the elements of a tensor in an object. */
int pickle_text(const struct pickle *pickle, pickle_ref ref, struct allowance *allowance,
		struct buf *out, struct ckptfs_error *err);
/* Appends a dict's key as Python's str() gives it, which is how DCP names it. */
int pickle_key_text(const struct pickle *pickle, pickle_ref key, struct allowance *allowance,
		    struct buf *out, struct ckptfs_error *err);
/*
 * As pickle_text(), and returns the value's kind: VALUE_DESCRIBED if a part of the text only
 * describes something, such as an object.
 */
int pickle_describe(const struct pickle *pickle, pickle_ref ref, struct allowance *allowance,
		    struct buf *out, struct ckptfs_error *err);
