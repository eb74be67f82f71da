/*
 * What the recipes know: the weights of each Hugging Face model, and where each trainer keeps them.
 * In a name, # stands for a layer's number and % for an expert's. Where a trainer stacks them, the
 * stored name lacks the number and its dot, and the tensor has a leading dimension for it.
 */
#pragma once

#include "catalog/catalog.h"

/* The sizes that a config gives. */
enum size {
	SIZE_NONE,
	SIZE_LAYERS,
	SIZE_EXPERTS,
	SIZE_VOCAB,
	SIZE_HIDDEN,
	SIZE_FFN,
	SIZE_EXPERT_FFN,
	SIZE_HEADS,
	SIZE_GROUPS, /* of heads that share a key and a value */
	SIZE_HEAD,
	SIZE_QUERIES, /* HEADS times HEAD */
	SIZE_KEYS,    /* GROUPS times HEAD */
	SIZE_COUNT,
};

/* A weight exists where the model, or its layer, has all of the weight's features. */
enum feature {
	HAS_OWN_HEAD = 1, /* not tied to the embedding */
	HAS_QK_NORM = 2,
	HAS_EXPERTS = 4,
	HAS_DENSE_MLP = 8,
};

struct weight {
	const char *name;
	enum size rows, columns;
	unsigned features;
	bool is_rotary; /* in each head, rows i and i + HEAD / 2 rotate together */
};

struct architecture {
	const char *model_type;
	const struct weight *weights;
	unsigned features;
	int64_t default_head; /* 0 for HIDDEN / HEADS */
};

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

struct model_config;

struct trainer {
	const char *name;
	const char *signs[2];	   /* globs, each of which matches one of its tensors */
	const char *const *others; /* globs of the tensors that are not the model's */
	const struct place *places;
	bool repeats_tied_head;
	/* 1 if rows 2i and 2i + 1 of a head rotate together, 0 if not, or a refusal. */
	int (*interleaves)(const struct catalog *catalog, const struct model_config *config,
			   struct ckptfs_error *err);
};

/* Every list here ends with an item that is zero. */
extern const struct architecture architectures[];
extern const struct trainer trainers[];
