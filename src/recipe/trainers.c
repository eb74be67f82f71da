#include "recipe/trainers.h"

#include "recipe/megatron.h"

/* ---- torchtitan ---- */

#define TITAN(name) "layers.#." name ".weight"

static const struct place torchtitan[] = {
	{ EMBEDDING, "tok_embeddings.weight", CUT_ALL },
	{ INPUT_NORM, TITAN("attention_norm"), CUT_ALL },
	{ ATTENTION("o_proj"), TITAN("attention.wo"), CUT_ALL },
	{ ATTENTION("q_norm"), TITAN("attention.q_norm"), CUT_ALL },
	{ ATTENTION("k_norm"), TITAN("attention.k_norm"), CUT_ALL },
	{ MLP_NORM, TITAN("ffn_norm"), CUT_ALL },
	{ MLP("down"), TITAN("feed_forward.w2"), CUT_ALL },
	{ FINAL_NORM, "norm.weight", CUT_ALL },
	/* As in 0.2. */
	{ ATTENTION("q_proj"), TITAN("attention.wq"), CUT_ALL },
	{ ATTENTION("k_proj"), TITAN("attention.wk"), CUT_ALL },
	{ ATTENTION("v_proj"), TITAN("attention.wv"), CUT_ALL },
	{ MLP("gate"), TITAN("feed_forward.w1"), CUT_ALL },
	{ MLP("up"), TITAN("feed_forward.w3"), CUT_ALL },
	{ ROUTER, TITAN("moe.router.gate"), CUT_ALL },
	{ EXPERT("gate"), "layers.#.moe.experts.%.w1", CUT_ALL },
	{ EXPERT("up"), "layers.#.moe.experts.%.w3", CUT_ALL },
	{ EXPERT("down"), "layers.#.moe.experts.%.w2", CUT_ALL },
	{ HEAD, "output.weight", CUT_ALL },
	/* As in 0.5. */
	{ ATTENTION("q_proj"), TITAN("attention.qkv_linear.wqkv"), CUT_QUERIES },
	{ ATTENTION("k_proj"), TITAN("attention.qkv_linear.wqkv"), CUT_KEYS },
	{ ATTENTION("v_proj"), TITAN("attention.qkv_linear.wqkv"), CUT_VALUES },
	{ MLP("gate"), TITAN("feed_forward.w13"), CUT_FIRST_PLANE },
	{ MLP("up"), TITAN("feed_forward.w13"), CUT_SECOND_PLANE },
	{ ROUTER, TITAN("feed_forward.router.gate"), CUT_ALL },
	{ EXPERT("gate"), TITAN("feed_forward.routed_experts.%.w13"), CUT_FIRST_PLANE },
	{ EXPERT("up"), TITAN("feed_forward.routed_experts.%.w13"), CUT_SECOND_PLANE },
	{ EXPERT("down"), TITAN("feed_forward.routed_experts.%.w2"), CUT_ALL },
	{ HEAD, "lm_head.weight", CUT_ALL },
	{ 0 },
};

static const char *const torchtitan_others[] = {
	"optimizer.*", "lr_scheduler.*", "dataloader.*", "train_state.*",
	"ema.*",       "freqs_cis",	 NULL,
};

/* Its Llama rotates complex numbers, and its Qwen3 rotates halves. */
static int torchtitan_interleaves(const struct value *settings, const struct model_config *config,
				  struct ckptfs_error *err)
{
	(void)settings, (void)err;
	return !strcmp(config->architecture->model_type, "llama");
}

/* ---- Megatron's GPTModel ---- */

#define GPT(name) "decoder.layers.#." name "weight"

static const struct place megatron[] = {
	{ EMBEDDING, "embedding.word_embeddings.weight", CUT_PADDED },
	{ INPUT_NORM, GPT("self_attention.linear_qkv.layer_norm_"), CUT_ALL },
	{ ATTENTION("q_proj"), GPT("self_attention.linear_qkv."), CUT_QUERIES },
	{ ATTENTION("k_proj"), GPT("self_attention.linear_qkv."), CUT_KEYS },
	{ ATTENTION("v_proj"), GPT("self_attention.linear_qkv."), CUT_VALUES },
	{ ATTENTION("o_proj"), GPT("self_attention.linear_proj."), CUT_ALL },
	{ ATTENTION("q_norm"), GPT("self_attention.q_layernorm."), CUT_ALL },
	{ ATTENTION("k_norm"), GPT("self_attention.k_layernorm."), CUT_ALL },
	{ MLP_NORM, GPT("mlp.linear_fc1.layer_norm_"), CUT_ALL },
	{ MLP_NORM, GPT("pre_mlp_layernorm."), CUT_ALL },
	{ MLP("gate"), GPT("mlp.linear_fc1."), CUT_FIRST_HALF },
	{ MLP("up"), GPT("mlp.linear_fc1."), CUT_SECOND_HALF },
	{ MLP("down"), GPT("mlp.linear_fc2."), CUT_ALL },
	{ ROUTER, GPT("mlp.router."), CUT_ALL },
	{ EXPERT("gate"), GPT("mlp.experts.experts.%.linear_fc1."), CUT_FIRST_HALF },
	{ EXPERT("up"), GPT("mlp.experts.experts.%.linear_fc1."), CUT_SECOND_HALF },
	{ EXPERT("down"), GPT("mlp.experts.experts.%.linear_fc2."), CUT_ALL },
	{ FINAL_NORM, "decoder.final_layernorm.weight", CUT_ALL },
	{ HEAD, "output_layer.weight", CUT_PADDED },
	{ 0 },
};

static const char *const megatron_others[] = {
	"optimizer.*",	   "chained_[0-9]*.optimizer.*",
	"rng_state*",	   "rerun_state_machine*",
	"*._extra_state*", NULL,
};

const struct trainer trainers[] = {
	{ "torchtitan",
	  { "tok_embeddings.weight", "layers.*.attention_norm.weight" },
	  torchtitan_others,
	  torchtitan,
	  true,
	  torchtitan_interleaves,
	  { NULL } },
	{ "megatron",
	  { "embedding.word_embeddings.weight", "decoder.layers.*" },
	  megatron_others,
	  megatron,
	  false,
	  megatron_interleaves,
	  { "common.pt", "common_state/shard_0_1" } },
	{ 0 },
};

const struct value *trainer_settings(const struct trainer *trainer, const struct catalog *catalog)
{
	const struct value *value = NULL;

	for (size_t i = 0; i < COUNT_OF(trainer->settings) && trainer->settings[i] && !value; i++)
		value = catalog_stored_value(catalog, trainer->settings[i]);
	return value;
}
