#include "recipe/models.h"

static const struct weight llama[] = {
	{ EMBEDDING, SIZE_VOCAB, SIZE_HIDDEN, 0, false },
	{ INPUT_NORM, SIZE_HIDDEN, SIZE_NONE, 0, false },
	{ ATTENTION("q_proj"), SIZE_QUERIES, SIZE_HIDDEN, 0, true },
	{ ATTENTION("k_proj"), SIZE_KEYS, SIZE_HIDDEN, 0, true },
	{ ATTENTION("v_proj"), SIZE_KEYS, SIZE_HIDDEN, 0, false },
	{ ATTENTION("o_proj"), SIZE_HIDDEN, SIZE_QUERIES, 0, false },
	{ ATTENTION("q_norm"), SIZE_HEAD, SIZE_NONE, HAS_QK_NORM, true },
	{ ATTENTION("k_norm"), SIZE_HEAD, SIZE_NONE, HAS_QK_NORM, true },
	{ MLP_NORM, SIZE_HIDDEN, SIZE_NONE, 0, false },
	{ MLP("gate"), SIZE_FFN, SIZE_HIDDEN, HAS_DENSE_MLP, false },
	{ MLP("up"), SIZE_FFN, SIZE_HIDDEN, HAS_DENSE_MLP, false },
	{ MLP("down"), SIZE_HIDDEN, SIZE_FFN, HAS_DENSE_MLP, false },
	{ ROUTER, SIZE_EXPERTS, SIZE_HIDDEN, HAS_EXPERTS, false },
	{ EXPERT("gate"), SIZE_EXPERT_FFN, SIZE_HIDDEN, HAS_EXPERTS, false },
	{ EXPERT("up"), SIZE_EXPERT_FFN, SIZE_HIDDEN, HAS_EXPERTS, false },
	{ EXPERT("down"), SIZE_HIDDEN, SIZE_EXPERT_FFN, HAS_EXPERTS, false },
	{ FINAL_NORM, SIZE_HIDDEN, SIZE_NONE, 0, false },
	{ HEAD, SIZE_VOCAB, SIZE_HIDDEN, HAS_OWN_HEAD, false },
	{ 0 },
};

const struct architecture architectures[] = {
	{ "llama", llama, 0, 0 },
	{ "qwen3", llama, HAS_QK_NORM, 128 },
	{ "qwen3_moe", llama, HAS_QK_NORM | HAS_EXPERTS, 0 },
	{ 0 },
};
