#include "recipe/megatron.h"

#include "format/model/config.h"
#include "format/torch/file.h"

/* An argument that was not saved agrees with any config. */
struct arguments {
	const struct pickle *pickle;
	struct pickle_items pairs;
	struct ckptfs_error *err;
};

/* pickle_field() looks at only the first keys, and there are hundreds of arguments. */
static pickle_ref argument(const struct arguments *args, const char *name)
{
	for (size_t i = 0; i < args->pairs.count; i += 2)
		if (pickle_string_is(args->pickle, args->pairs.at[i], name))
			return args->pairs.at[i + 1];
	return 0;
}

static bool is_on(const struct arguments *args, const char *name)
{
	return pickle_is_true(args->pickle, argument(args, name));
}

static bool is_given(const struct arguments *args, const char *name)
{
	return pickle_is_given(args->pickle, argument(args, name));
}

static const char *word_of(const struct arguments *args, const char *name)
{
	return pickle_string(args->pickle, argument(args, name));
}

static int compare_numbers(const char *name, double saved, double wanted, struct ckptfs_error *err)
{
	if (saved == wanted)
		return 0;
	return error_set(err, ENOTSUP, "it was trained with %s %.15g, but config.json has %.15g",
			 name, saved, wanted);
}

/* `saved` may be NULL. */
static int compare_words(const char *name, const char *saved, const char *wanted,
			 struct ckptfs_error *err)
{
	if (!saved || !strcmp(saved, wanted))
		return 0;
	return error_set(err, ENOTSUP, "it was trained with %s '%s', but config.json has '%s'",
			 name, saved, wanted);
}

static int check_number(const struct arguments *args, const char *name, double wanted)
{
	pickle_ref value = argument(args, name);
	double saved = wanted;
	int64_t whole;

	if (pickle_int(args->pickle, value, &whole))
		saved = (double)whole;
	else if (pickle_type(args->pickle, value) == PICKLE_FLOAT)
		memcpy(&saved, pickle_body(args->pickle, value), sizeof(saved));
	return compare_numbers(name, saved, wanted, args->err);
}

static int check_word(const struct arguments *args, const char *name, const char *wanted)
{
	return compare_words(name, word_of(args, name), wanted, args->err);
}

/* These would need other numbers or other layers, and not only other places. */
static int refuse_unknown(const struct arguments *args)
{
	static const char *const switches[] = { "apply_layernorm_1p",
						"layernorm_zero_centered_gamma",
						"apply_residual_connection_post_layernorm",
						"qk_l2_norm" };

	for (size_t i = 0; i < COUNT_OF(switches); i++)
		if (is_on(args, switches[i]))
			return error_set(args->err, ENOTSUP, "it was trained with %s", switches[i]);
	return is_given(args, "no_rope_freq") ?
		       error_set(args->err, ENOTSUP, "it was trained with no_rope_freq") :
		       0;
}

static int check_heads(const struct arguments *args, const int64_t *sizes)
{
	bool is_grouped =
		!argument(args, "group_query_attention") || is_on(args, "group_query_attention");

	TRY(check_number(args, "num_attention_heads", (double)sizes[SIZE_HEADS]));
	return check_number(args, is_grouped ? "num_query_groups" : "num_attention_heads",
			    (double)sizes[SIZE_GROUPS]);
}

/* As transformers names it; NULL if the arguments do not tell. */
static const char *rope_type_of(const struct arguments *args)
{
	const char *embedding = word_of(args, "position_embedding_type");

	if (embedding && strcmp(embedding, "rope") != 0)
		return embedding;
	if (is_given(args, "rotary_seq_len_interpolation_factor"))
		return is_on(args, "use_rope_scaling") ? "llama3 and linear" : "linear";
	if (!argument(args, "use_rope_scaling"))
		return NULL;
	return is_on(args, "use_rope_scaling") ? "llama3" : "default";
}

static int check_rope(const struct arguments *args, const struct model_settings *wanted)
{
	TRY(check_number(args, "rotary_base", wanted->rope_theta));
	TRY(check_number(args, "rotary_percent", 1));
	TRY(compare_words("rope_type", rope_type_of(args), wanted->rope_type, args->err));
	TRY(check_number(args, "rotary_seq_len_interpolation_factor", wanted->rope_factor));
	if (!is_on(args, "use_rope_scaling"))
		return 0;
	TRY(check_number(args, "rope_scaling_factor", wanted->rope_factor));
	/* Megatron has no arguments for the rest of Llama 3's scaling. */
	TRY(compare_numbers("low_freq_factor", 1, wanted->rope_low_factor, args->err));
	TRY(compare_numbers("high_freq_factor", 4, wanted->rope_high_factor, args->err));
	return compare_numbers("original_max_position_embeddings", 8192,
			       wanted->rope_original_length, args->err);
}

/* As transformers names it; NULL if the arguments do not tell. */
static const char *activation_of(const struct arguments *args)
{
	if (is_on(args, "squared_relu"))
		return "relu2";
	if (is_on(args, "quick_geglu"))
		return "quick_gelu";
	if (!argument(args, "swiglu"))
		return NULL;
	return is_on(args, "swiglu") ? "silu" : "gelu";
}

static int check_routing(const struct arguments *args, const struct model_settings *wanted)
{
	/* A softmax over the chosen experts alone is one over all, normalized. */
	bool normalizes = !is_on(args, "moe_router_pre_softmax");

	TRY(check_number(args, "moe_router_topk", wanted->experts_per_token));
	TRY(check_word(args, "moe_router_score_function", "softmax"));
	TRY(check_number(args, "moe_router_topk_scaling_factor", 1));
	if (!argument(args, "moe_router_pre_softmax") || normalizes == wanted->normalizes_routing)
		return 0;
	return error_set(
		args->err, ENOTSUP,
		"it was trained with%s moe_router_pre_softmax, but config.json's norm_topk_prob is %s",
		normalizes ? "out" : "", normalizes ? "false" : "true");
}

static int judge(const struct arguments *args, const struct model_config *config)
{
	const struct model_settings *wanted = &config->settings;

	TRY(refuse_unknown(args));
	TRY(check_heads(args, config->sizes));
	TRY(check_rope(args, wanted));
	/* The second is the name in later releases. */
	TRY(check_number(args, "norm_epsilon", wanted->norm_epsilon));
	TRY(check_number(args, "layernorm_epsilon", wanted->norm_epsilon));
	TRY(check_word(args, "normalization", "RMSNorm"));
	TRY(compare_words("the activation", activation_of(args), wanted->activation, args->err));
	if (config->architecture->features & HAS_EXPERTS)
		TRY(check_routing(args, wanted));
	return is_on(args, "rotary_interleaved");
}

int megatron_interleaves(const struct value *common, const struct model_config *config,
			 struct ckptfs_error *err)
{
	CLEANUP(torch_file_free) struct torch_file file = { 0 };
	CLEANUP(buf_free) struct buf blob = { 0 };
	const struct pickle *pickle = &file.pickle;
	struct source source;
	pickle_ref state;

	if (!common)
		return 0;
	TRY(bytes_read(&common->blob, common->name, &blob, err));
	source = source_of_memory(common->name, blob.data, blob.len);
	TRY(torch_file_read(&file, &source, err));
	/* A dict, or in later releases a list of one. */
	state = pickle_item(pickle, pickle->root, 0) ?: pickle->root;
	state = pickle_part(pickle, pickle_field(pickle, state, "args"), PICKLE_STATE);
	return judge(&(struct arguments){ pickle, pickle_pairs(pickle, state), err }, config);
}
