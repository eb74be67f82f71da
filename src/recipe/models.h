/*
 * The weights of each Hugging Face model that recipes can make. In a name, # stands for a layer's
 * number and % for an expert's. Every list ends with an item that is zero.
 */
#pragma once

#include "base/util.h"

#define EMBEDDING "model.embed_tokens.weight"
#define FINAL_NORM "model.norm.weight"
#define HEAD "lm_head.weight"
#define LAYER(name) "model.layers.#." name ".weight"
#define INPUT_NORM LAYER("input_layernorm")
#define MLP_NORM LAYER("post_attention_layernorm")
#define ATTENTION(name) LAYER("self_attn." name)
#define MLP(name) LAYER("mlp." name "_proj")
#define ROUTER LAYER("mlp.gate")
#define EXPERT(name) LAYER("mlp.experts.%." name "_proj")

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

extern const struct architecture architectures[];
