#include "recipe/recipe.h"

#include "catalog/derive.h"
#include "format/format.h"
#include "format/model/config.h"
#include "recipe/weights.h"
#include "recipe/wrappers.h"

struct attempt {
	struct catalog *catalog;
	struct tensor_list *model;
	const char **used;
	struct ckptfs_error *err;
};

static int unwrap(const struct attempt *attempt, const struct wrapper *wrapper)
{
	*attempt->used = wrapper->name;
	return wrapper_remove(attempt->catalog, wrapper, attempt->model, attempt->err);
}

static int derive(const struct attempt *attempt, const struct trainer *trainer)
{
	*attempt->used = trainer->name;
	return weights_derive(attempt->catalog, trainer, attempt->model, attempt->err);
}

/* A copy of the weights alone no longer says how their rows were paired. */
static int derive_unasked(const struct attempt *attempt, const struct trainer *trainer)
{
	if (!trainer->settings[0] || trainer_settings(trainer, attempt->catalog))
		return derive(attempt, trainer);
	*attempt->used = trainer->name;
	return error_set(attempt->err, ENOTSUP,
			 "it has lost the trainer's settings, '%s' or '%s': use a copy that has "
			 "them, or give recipe=%s if the rotary embedding was not interleaved",
			 trainer->settings[0], trainer->settings[1], trainer->name);
}

/* Wrappers lie outermost first in their table. A config shows that there is a model in them. */
static int unwrap_all(const struct attempt *attempt)
{
	const struct catalog *catalog = attempt->catalog;

	for (const struct wrapper *it = wrappers; it->name; it++)
		if ((wrapper_is_named(it, catalog) ||
		     (catalog_has_config(catalog) && strcmp(it->name, "deepspeed") != 0)) &&
		    wrapper_applies(it, attempt->model))
			TRY(unwrap(attempt, it));
	return 0;
}

/* ZeRO-3's model states have every parameter's name, and none of its values. */
static int refuse_emptied(const struct catalog *catalog, struct ckptfs_error *err)
{
	const struct value *value =
		catalog_stored_value(catalog, "ds_config.zero_optimization.stage");

	if (!strcmp(catalog->format, format_deepspeed.name) ||
	    !(glob_matches("zero_pp_rank_*_model_states.pt", basename(catalog->path)) ||
	      (value && value->text.literal && !strcmp(value->text.literal, "3"))))
		return 0;
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];

		if (tensor->ndim == 1 && !tensor->shape[0] &&
		    !strncmp(tensor->stored_name, "module.", strlen("module.")))
			return tensor_error(
				err, ENOTSUP, catalog->path, tensor,
				"ZeRO-3 keeps its values in the optimizer's files: name the step's folder");
	}
	return 0;
}

static int choose(const struct attempt *attempt, const struct ckptfs_options *options)
{
	/* Whoever chooses or changes names has dealt with prefixes. */
	if (!options->select.count && !options->strip.count && !options->rename.count)
		TRY(unwrap_all(attempt));
	for (const struct trainer *it = trainers; it->name; it++)
		if (trainer_wrote(it, attempt->model))
			return derive_unasked(attempt, it);
	return *attempt->used ? weights_check(attempt->catalog, attempt->model,
					      options->exclude.count, attempt->err) :
				0;
}

static int follow(const struct attempt *attempt, const char *name)
{
	CLEANUP(buf_free) struct buf known = { 0 };

	for (const struct trainer *it = trainers; it->name; it++) {
		if (!strcmp(it->name, name))
			return derive(attempt, it);
		buf_printf(&known, ", %s", it->name);
	}
	for (const struct wrapper *it = wrappers; it->name; it++) {
		if (!strcmp(it->name, name))
			return unwrap(attempt, it);
		buf_printf(&known, ", %s", it->name);
	}
	TRY(buf_check(&known, attempt->err));
	return error_set(attempt->err, EINVAL, "recipe: '%s' is not one of auto, none%s", name,
			 known.data);
}

int recipe_make(struct catalog *catalog, const char *name, const struct ckptfs_options *options,
		struct tensor_list *model, const char **used, struct ckptfs_error *err)
{
	struct attempt attempt = { catalog, model, used, err };
	size_t count = catalog->tensors.count;
	int rc;

	*used = NULL;
	*model = (struct tensor_list){ calloc(count + 1, sizeof(struct tensor *)), count,
				       count + 1 };
	if (!model->items)
		return error_no_memory(err);
	for (size_t i = 0; i < count; i++)
		model->items[i] = catalog->tensors.items[i];
	if (!strcmp(name, "none"))
		return 0;
	TRY(refuse_emptied(catalog, err));
	rc = strcmp(name, "auto") ? follow(&attempt, name) : choose(&attempt, options);
	if (rc != -ENOTSUP)
		return rc;
	return error_prefix(err, rc,
			    "%s: the %s recipe does not fit (recipe=none keeps the stored names)",
			    catalog->path, *used);
}

int recipe_apply(struct catalog *catalog, const struct ckptfs_options *options,
		 struct ckptfs_error *err)
{
	CLEANUP(tensor_list_free) struct tensor_list model = { 0 };

	if (!options || !options->recipe)
		return 0;
	TRY(recipe_make(catalog, options->recipe, options, &model, &catalog->recipe, err));
	return catalog->recipe ? catalog_list_only(catalog, &model, err) : 0;
}

int recipe_open(const char *path, const struct ckptfs_options *options, struct catalog **out,
		struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;

	TRY(format_open(path, options, NULL, &catalog, err));
	TRY(recipe_apply(catalog, options, err));
	*out = TAKE(catalog);
	return 0;
}
