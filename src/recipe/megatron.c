#include "recipe/megatron.h"

#include "format/model/config.h"
#include "format/torch/file.h"

/* pickle_field() looks at only the first keys, and there are hundreds of arguments. */
static pickle_ref argument(const struct pickle *pickle, pickle_ref args, const char *name)
{
	struct pickle_items pairs = pickle_pairs(pickle, pickle_part(pickle, args, PICKLE_STATE));

	for (size_t i = 0; i < pairs.count; i += 2)
		if (pickle_string_is(pickle, pairs.at[i], name))
			return pairs.at[i + 1];
	return 0;
}

static int check_number(const struct pickle *pickle, pickle_ref args, const char *name,
			double wanted, struct ckptfs_error *err)
{
	pickle_ref value = argument(pickle, args, name);
	double saved = wanted;
	int64_t whole;

	if (pickle_int(pickle, value, &whole))
		saved = (double)whole;
	else if (pickle_type(pickle, value) == PICKLE_FLOAT)
		memcpy(&saved, pickle_body(pickle, value), sizeof(saved));
	if (saved == wanted)
		return 0;
	return error_set(err, ENOTSUP, "it was trained with %s %.15g, but config.json has %.15g",
			 name, saved, wanted);
}

static int judge(const struct pickle *pickle, pickle_ref args, const struct model_config *config,
		 struct ckptfs_error *err)
{
	/* These would need other numbers, and not only other places. */
	static const char *const unknown[] = { "apply_layernorm_1p",
					       "layernorm_zero_centered_gamma" };
	pickle_ref grouped = argument(pickle, args, "group_query_attention");

	for (size_t i = 0; i < COUNT_OF(unknown); i++)
		if (pickle_is_true(pickle, argument(pickle, args, unknown[i])))
			return error_set(err, ENOTSUP, "it was trained with %s", unknown[i]);
	TRY(check_number(pickle, args, "rotary_base", config->rope_theta, err));
	TRY(check_number(pickle, args, "rotary_percent", 1, err));
	TRY(check_number(pickle, args, "num_attention_heads", (double)config->sizes[SIZE_HEADS],
			 err));
	TRY(check_number(pickle, args,
			 !grouped || pickle_is_true(pickle, grouped) ? "num_query_groups" :
								       "num_attention_heads",
			 (double)config->sizes[SIZE_GROUPS], err));
	return pickle_is_true(pickle, argument(pickle, args, "rotary_interleaved"));
}

int megatron_interleaves(const struct catalog *catalog, const struct model_config *config,
			 struct ckptfs_error *err)
{
	/* A dict, or in later releases a list of one. */
	static const char *const names[] = { "common.pt", "common_state/shard_0_1" };
	CLEANUP(torch_file_free) struct torch_file file = { 0 };
	CLEANUP(buf_free) struct buf blob = { 0 };
	const struct pickle *pickle = &file.pickle;
	const struct value *common = NULL;
	struct source source;
	pickle_ref state;

	for (size_t i = 0; i < COUNT_OF(names) && !common; i++)
		common = catalog_value(catalog, names[i], strlen(names[i]));
	if (!common)
		return 0;
	TRY(bytes_read(&common->blob, common->name, &blob, err));
	source = source_of_memory(common->name, blob.data, blob.len);
	TRY(torch_file_read(&file, &source, err));
	state = pickle_item(pickle, pickle->root, 0) ?: pickle->root;
	return judge(pickle, pickle_field(pickle, state, "args"), config, err);
}
