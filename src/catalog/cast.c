/*
 * No format marks a scale as one, and each quantizer has its own names for them. What they share is
 * that they keep scales, zero points and codebooks in the module that holds the narrow values.
 */
#include "catalog/cast.h"

#include <fnmatch.h>

/* Scales for activations, caches and simulated quantization, which have no narrow values nearby. */
static const char *const lone_scales[] = {
	"*weight_*scale*", "*input_*scale*", "*output_scale", "*pre_quant_scale",
	"[qkv]_scale",	   "kv_scale",	     "prob_scale",    "*zero_point",
	"*amax",	   "*amax_history*", "absmax*",	      "qmap[0-9]",
};

/* All that these modules hold. */
static const char *const quantizers[] = { "_quantizer.", "_fake_quant.",
					  "activation_post_process." };

/* The length of the part before the last dot. */
static size_t module_len(const char *name, size_t len)
{
	const char *dot = memrchr(name, '.', len);

	return dot ? (size_t)(dot - name) : 0;
}

/* What follows the last dot. A longer one than any that means something is cut short. */
struct leaf {
	char text[128];
};

static struct leaf leaf_of(const char *name, size_t len)
{
	size_t at = module_len(name, len);
	struct leaf leaf = { 0 };

	at += name[at] == '.';
	memcpy(leaf.text, name + at, MIN(len - at, sizeof(leaf.text) - 1));
	return leaf;
}

/* A matrix of narrow floats, or of integers that may be packed. Indexes have 64 bits. */
static bool is_quantized(const struct tensor *tensor)
{
	const struct dtype *type = &dtypes[tensor->stored];

	return tensor->ndim >= 2 && type->cell_size <= 4 && type->kind != DTYPE_BOOL &&
	       type->kind != DTYPE_COMPLEX && !dtype_is_castable(tensor->stored);
}

static int note(struct table *quantized, const char *name, size_t len, struct ckptfs_error *err)
{
	return table_put(quantized, name, len, name) == -ENOMEM ? error_no_memory(err) : 0;
}

/* Enters the names of quantized tensors, which may have parts under them, and of their modules. */
static int find_quantized(const struct catalog *catalog, struct table *quantized,
			  struct ckptfs_error *err)
{
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];
		size_t len = shared_name_len(tensor->name, tensor->name_len);

		if (is_quantized(tensor))
			TRY(note(quantized, tensor->name, len, err));
		/* bitsandbytes can store its 4-bit values in what looks like BF16 or F32. */
		if (is_quantized(tensor) || !strcmp(leaf_of(tensor->name, len).text, "absmax"))
			TRY(note(quantized, tensor->name, module_len(tensor->name, len), err));
	}
	return 0;
}

static bool is_lone_scale(const char *name, const char *leaf)
{
	for (size_t i = 0; i < COUNT_OF(lone_scales); i++)
		if (!fnmatch(lone_scales[i], leaf, 0))
			return true;
	for (size_t i = 0; i < COUNT_OF(quantizers); i++)
		if (strstr(name, quantizers[i]))
			return true;
	return false;
}

static bool is_left_alone(const struct tensor *tensor, const struct table *quantized)
{
	size_t len = shared_name_len(tensor->name, tensor->name_len);
	size_t module = module_len(tensor->name, len);
	struct leaf leaf = leaf_of(tensor->name, len);

	if (!tensor->ndim || (len && table_get(quantized, tensor->name, len)))
		return true;
	if (!strcmp(leaf.text, "weight") || !fnmatch("*bias", leaf.text, 0))
		return false;
	if (box_volume(tensor->ndim, tensor->shape) == 1 || is_lone_scale(tensor->name, leaf.text))
		return true;
	/* The top level is no module: anything may lie side by side there. */
	return table_get(quantized, tensor->name, module) && (module || strstr(leaf.text, "scale"));
}

int catalog_cast(struct catalog *catalog, enum ckptfs_dtype dtype, struct ckptfs_error *err)
{
	CLEANUP(table_free) struct table quantized = { 0 };

	TRY(find_quantized(catalog, &quantized, err));
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		struct tensor *tensor = catalog->tensors.items[i];

		if (dtype_is_castable(tensor->stored) && !is_left_alone(tensor, &quantized))
			tensor->dtype = dtype;
	}
	return 0;
}
