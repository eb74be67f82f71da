#include "recipe/config.h"

#include <jansson.h>
#include <stdio.h>

#include "format/model/config.h"
#include "format/model/names.h"

#define MAX_SIZE (1 << 24)

static int find_architecture(const json_t *root, struct model_config *config,
			     struct ckptfs_error *err)
{
	static const char *const unknown[] = { "attention_bias", "mlp_bias" };
	const char *type = json_string_value(json_object_get(root, "model_type")) ?: "";
	const struct architecture *it = architectures;

	while (it->model_type && strcmp(it->model_type, type) != 0)
		it++;
	if (!it->model_type)
		return error_set(err, ENOTSUP, "no recipe makes config.json's model_type, '%s'",
				 type);
	for (size_t i = 0; i < COUNT_OF(unknown); i++)
		if (json_is_true(json_object_get(root, unknown[i])))
			return error_set(err, ENOTSUP, "no recipe makes a model with %s",
					 unknown[i]);
	config->architecture = it;
	config->is_quantized = json_is_object(json_object_get(root, "quantization_config"));
	config->needs_head = glob_matches(
		"*ForCausalLM",
		json_string_value(json_array_get(json_object_get(root, "architectures"), 0)) ?: "");
	return 0;
}

/* Without a default, the key must be there. */
static int take_size(const json_t *root, const char *key, int64_t otherwise, int64_t max,
		     int64_t *out, struct ckptfs_error *err)
{
	const json_t *value = json_object_get(root, key);

	*out = value && !json_is_null(value) ? json_integer_value(value) : otherwise;
	if (*out < 1 || *out > max)
		return error_set(err, ENOTSUP,
				 "config.json's %s is not a whole number from 1 to %" PRId64, key,
				 max);
	return 0;
}

static int take_sizes(const json_t *root, struct model_config *config, struct ckptfs_error *err)
{
	int64_t *sizes = config->sizes;

	TRY(take_size(root, "num_hidden_layers", 0, MAX_LAYERS, &sizes[SIZE_LAYERS], err));
	TRY(take_size(root, "vocab_size", 0, MAX_SIZE, &sizes[SIZE_VOCAB], err));
	TRY(take_size(root, "hidden_size", 0, MAX_SIZE, &sizes[SIZE_HIDDEN], err));
	TRY(take_size(root, "intermediate_size", 0, MAX_SIZE, &sizes[SIZE_FFN], err));
	TRY(take_size(root, "num_attention_heads", 0, MAX_LAYERS, &sizes[SIZE_HEADS], err));
	TRY(take_size(root, "num_key_value_heads", sizes[SIZE_HEADS], MAX_LAYERS,
		      &sizes[SIZE_GROUPS], err));
	TRY(take_size(root, "head_dim",
		      config->architecture->default_head ?: sizes[SIZE_HIDDEN] / sizes[SIZE_HEADS],
		      MAX_SIZE, &sizes[SIZE_HEAD], err));
	if (sizes[SIZE_HEADS] % sizes[SIZE_GROUPS] || sizes[SIZE_HEAD] % 2)
		return error_set(err, ENOTSUP,
				 "config.json's heads are of an odd size, or in unequal groups");
	sizes[SIZE_QUERIES] = sizes[SIZE_HEADS] * sizes[SIZE_HEAD];
	sizes[SIZE_KEYS] = sizes[SIZE_GROUPS] * sizes[SIZE_HEAD];
	return 0;
}

static double number_of(const json_t *object, const char *key, double otherwise)
{
	const json_t *value = json_object_get(object, key);

	return json_is_number(value) ? json_number_value(value) : otherwise;
}

static const char *word_of(const json_t *object, const char *key, const char *otherwise)
{
	return json_string_value(json_object_get(object, key)) ?: otherwise;
}

/* With the defaults of transformers. Before its release 5, rope_theta was at the top. */
static void take_settings(const json_t *root, struct model_settings *out)
{
	const json_t *scaling = json_object_get(root, "rope_scaling");
	const json_t *rope =
		json_object_size(scaling) ? scaling : json_object_get(root, "rope_parameters");
	const char *activation = word_of(root, "hidden_act", "silu");

	*out = (struct model_settings){
		.norm_epsilon = number_of(root, "rms_norm_eps", 1e-6),
		.rope_theta = number_of(rope, "rope_theta", number_of(root, "rope_theta", 10000)),
		.rope_factor = number_of(rope, "factor", 1),
		.rope_low_factor = number_of(rope, "low_freq_factor", 0),
		.rope_high_factor = number_of(rope, "high_freq_factor", 0),
		.rope_original_length = number_of(rope, "original_max_position_embeddings", 0),
		.experts_per_token = number_of(root, "num_experts_per_tok", 8),
		.normalizes_routing = json_is_true(json_object_get(root, "norm_topk_prob")),
	};
	snprintf(out->activation, WORD_SIZE, "%s",
		 strcmp(activation, "swish") ? activation : "silu");
	snprintf(out->rope_type, WORD_SIZE, "%s",
		 word_of(rope, "rope_type", word_of(rope, "type", "default")));
}

static int take_experts(const json_t *root, struct model_config *config, struct ckptfs_error *err)
{
	const char *count =
		json_object_get(root, "num_experts") ? "num_experts" : "num_local_experts";
	const json_t *dense = json_object_get(root, "mlp_only_layers");
	int64_t *sizes = config->sizes, period;

	TRY(take_size(root, count, 0, MAX_LAYERS, &sizes[SIZE_EXPERTS], err));
	TRY(take_size(root, "moe_intermediate_size", 0, MAX_SIZE, &sizes[SIZE_EXPERT_FFN], err));
	TRY(take_size(root, "decoder_sparse_step", 1, MAX_LAYERS, &period, err));
	for (int64_t layer = period - 1; layer < sizes[SIZE_LAYERS]; layer += period)
		config->has_experts[layer] = true;
	for (size_t i = 0; i < json_array_size(dense); i++) {
		uint64_t layer = (uint64_t)json_integer_value(json_array_get(dense, i));

		if (layer < MAX_LAYERS)
			config->has_experts[layer] = false;
	}
	return 0;
}

int model_config_read(const struct catalog *catalog, struct model_config *config,
		      struct ckptfs_error *err)
{
	const struct asset *asset = catalog_asset(catalog, CONFIG_NAME);
	CLEANUP(buf_free) struct buf text = { 0 };
	json_auto_t *root = NULL;
	json_error_t fault;

	*config = (struct model_config){ 0 };
	if (!asset)
		return error_set(err, ENOTSUP,
				 "it has no config.json: name the folder that has one with assets");
	TRY(asset_read(asset, &text, err));
	root = json_loadb(text.data, text.len, 0, &fault);
	if (!root)
		return error_set(err, ENOTSUP, "config.json, line %d: %s", fault.line, fault.text);
	TRY(find_architecture(root, config, err));
	TRY(take_sizes(root, config, err));
	take_settings(root, &config->settings);
	config->features = config->architecture->features & ~(unsigned)HAS_EXPERTS;
	if (!json_is_true(json_object_get(root, "tie_word_embeddings")))
		config->features |= HAS_OWN_HEAD;
	return config->architecture->features & HAS_EXPERTS ? take_experts(root, config, err) : 0;
}
