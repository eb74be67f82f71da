#include "recipe/wrappers.h"

#include "catalog/derive.h"
#include "catalog/nesting.h"
#include "format/model/config.h"

const struct wrapper wrappers[] = {
	{ "lightning", "state_dict.", .holds_attribute = true,
	  .signs = { "pytorch-lightning_version", "meta.pt" } },
	{ "accelerate", "model.", .is_also_a_name = true },
	{ "deepspeed", "module.", .signs = { "ds_version" } },
	{ "ddp", .prefix = "module." },
	{ 0 },
};

bool wrapper_is_named(const struct wrapper *wrapper, const struct catalog *catalog)
{
	for (size_t i = 0; i < COUNT_OF(wrapper->signs) && wrapper->signs[i]; i++)
		if (catalog_stored_value(catalog, wrapper->signs[i]))
			return true;
	return !strcmp(wrapper->name, catalog->format);
}

static bool begins(const struct tensor *tensor, const char *prefix, size_t len)
{
	return tensor->name_len > len && !memcmp(tensor->name, prefix, len);
}

bool wrapper_applies(const struct wrapper *wrapper, const struct tensor_list *tensors)
{
	size_t len = strlen(wrapper->prefix), count = 0;

	for (size_t i = 0; i < tensors->count; i++) {
		const struct tensor *tensor = tensors->items[i];

		if (!begins(tensor, wrapper->prefix, len))
			continue;
		if (nesting_splits_first_dot(tensor->nesting, tensor->name))
			return true;
		count++;
	}
	return count && count == tensors->count && !wrapper->is_also_a_name;
}

static int remove_prefix(struct catalog *catalog, const char *prefix, size_t len,
			 struct tensor_list *tensors, struct ckptfs_error *err)
{
	size_t kept = 0;

	for (size_t i = 0; i < tensors->count; i++) {
		const struct tensor *tensor = tensors->items[i];

		if (begins(tensor, prefix, len))
			TRY(catalog_alias_tensor(catalog, tensor->name + len,
						 tensor->name_len - len, tensor,
						 &tensors->items[kept++], err));
	}
	tensors->count = kept;
	return kept ? 0 : error_set(err, ENOTSUP, "no tensor's name begins with '%s'", prefix);
}

static int remove_attribute(struct catalog *catalog, const struct wrapper *wrapper,
			    struct tensor_list *tensors, struct ckptfs_error *err)
{
	const char *first = tensors->items[0]->name;
	size_t len = strcspn(first, ".") + 1, i = 0;

	while (i < tensors->count && begins(tensors->items[i], first, len))
		i++;
	if (i == tensors->count)
		return remove_prefix(catalog, first, len, tensors, err);
	/* A training loop of the user's own keeps the model itself under that key. */
	if (!wrapper_is_named(wrapper, catalog))
		return 0;
	return error_set(
		err, ENOTSUP,
		"'%s' and '%s' are not in one attribute: choose the model with select and strip",
		first, tensors->items[i]->name);
}

int wrapper_remove(struct catalog *catalog, const struct wrapper *wrapper,
		   struct tensor_list *tensors, struct ckptfs_error *err)
{
	TRY(remove_prefix(catalog, wrapper->prefix, strlen(wrapper->prefix), tensors, err));
	/* Without a config, the user's module is all the model that there is. */
	return wrapper->holds_attribute && catalog_has_config(catalog) ?
		       remove_attribute(catalog, wrapper, tensors, err) :
		       0;
}
