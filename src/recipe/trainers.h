/*
 * Where each trainer keeps a model's weights. Where it stacks layers or experts, the stored name
 * lacks the number and its dot, and the tensor has a leading dimension for it. Every list ends with
 * an item that is zero.
 */
#pragma once

#include "recipe/config.h"

/* Which of a stored tensor's rows make a weight. */
enum cut {
	CUT_ALL,
	CUT_PADDED, /* the first of any number */
	CUT_FIRST_HALF,
	CUT_SECOND_HALF,
	CUT_FIRST_PLANE, /* of two, in a dimension before the rows */
	CUT_SECOND_PLANE,
	CUT_QUERIES, /* each group has its queries, then its key, then its value */
	CUT_KEYS,
	CUT_VALUES,
};

/* Of several places for a weight, the first that the checkpoint has counts. */
struct place {
	const char *weight, *stored;
	enum cut cut;
};

struct trainer {
	const char *name;
	const char *signs[2];	   /* globs, each of which matches one of its tensors */
	const char *const *others; /* globs of the tensors that are not the model's */
	const struct place *places;
	bool repeats_tied_head;
	/* 1 if rows 2i and 2i + 1 of a head rotate together, 0 if not, or a refusal. */
	int (*interleaves)(const struct value *settings, const struct model_config *config,
			   struct ckptfs_error *err);
	const char *settings[2]; /* the names of the value in which it always saves those, if any */
};

extern const struct trainer trainers[];

/* NULL if it saves none, or the checkpoint has lost them. */
const struct value *trainer_settings(const struct trainer *trainer, const struct catalog *catalog);
