/* A recipe shows a trainer's checkpoint as the Hugging Face model that it trains. */
#pragma once

#include "base/options.h"
#include "catalog/catalog.h"

/*
 * Makes the model's tensors by the recipe of this name, which may be "auto" or "none". The catalog
 * is sealed, and owns them but does not list them. `*used` is the recipe's name; if none applies it
 * is NULL, and the list is the catalog's own tensors. The caller frees the list's items.
 */
int recipe_make(struct catalog *catalog, const char *name, const struct ckptfs_options *options,
		struct tensor_list *model, const char **used, struct ckptfs_error *err);

/* If the options name a recipe and it applies, makes the catalog list the model alone. */
int recipe_apply(struct catalog *catalog, const struct ckptfs_options *options,
		 struct ckptfs_error *err);
/* format_open(), and then that. */
int recipe_open(const char *path, const struct ckptfs_options *options, struct catalog **out,
		struct ckptfs_error *err);
