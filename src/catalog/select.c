#include "catalog/select.h"

#include "catalog/build.h"
#include "catalog/cast.h"
#include "catalog/nesting.h"
#include "catalog/rename.h"

/* A rank's own entry, NAME@rankN, goes where NAME goes, unless the glob has an @ itself. */
static bool entry_matches(const char *glob, const char *name)
{
	size_t len = shared_name_len(name, strlen(name));
	char shared[MAX_NAME_LEN];

	if (!name[len] || strchr(glob, '@'))
		return glob_matches(glob, name);
	*(char *)mempcpy(shared, name, len) = '\0';
	return glob_matches(glob, shared);
}

static bool any_matches(const struct string_list *globs, const char *name)
{
	for (size_t i = 0; i < globs->count; i++)
		if (entry_matches(globs->items[i], name))
			return true;
	return false;
}

static bool is_selected(const struct ckptfs_options *options, const char *name)
{
	return (!options->select.count || any_matches(&options->select, name)) &&
	       !any_matches(&options->exclude, name);
}

/* A glob that matches nothing is a typing mistake more often than not. */
static int check_globs(const struct catalog *catalog, const char *key,
		       const struct string_list *globs, struct ckptfs_error *err)
{
	for (size_t i = 0; i < globs->count; i++) {
		const char *glob = globs->items[i];
		bool found = false;

		for (size_t t = 0; t < catalog->tensors.count && !found; t++)
			found = entry_matches(glob, catalog->tensors.items[t]->name);
		for (size_t v = 0; v < catalog->values.count && !found; v++)
			found = entry_matches(glob, catalog->values.items[v]->name);
		if (!found)
			return error_set(err, EINVAL, "%s: %s=%s matches nothing", catalog->path,
					 key, glob);
	}
	return 0;
}

/* Strips each prefix in turn, and enters the entry under what is left. */
static int rename_entry(struct catalog *catalog, const struct string_list *prefixes,
			struct table *names, void *entry, const char **name, size_t *len,
			struct ckptfs_error *err)
{
	const char *stored = *name;

	for (size_t i = 0; i < prefixes->count; i++) {
		size_t prefix_len = strlen(prefixes->items[i]);

		if (!strncmp(*name, prefixes->items[i], prefix_len)) {
			*name += prefix_len;
			*len -= prefix_len;
		}
	}
	if (catalog_tensor(catalog, *name, *len) || catalog_value(catalog, *name, *len))
		return error_set(err, EINVAL,
				 "%s: after strip, '%s' and another entry are both named '%s'",
				 catalog->path, stored, *name);
	return table_put(names, *name, *len, entry) ? error_no_memory(err) : 0;
}

static int select_tensors(struct catalog *catalog, const struct ckptfs_options *options,
			  struct ckptfs_error *err)
{
	size_t count = catalog->tensors.count;

	catalog->tensors.count = 0;
	for (size_t i = 0; i < count; i++) {
		struct tensor *tensor = catalog->tensors.items[i];

		if (!is_selected(options, tensor->name))
			continue;
		TRY(rename_entry(catalog, &options->strip, &catalog->tensor_names, tensor,
				 &tensor->name, &tensor->name_len, err));
		tensor->index = catalog->tensors.count++;
		catalog->tensors.items[tensor->index] = tensor;
	}
	return 0;
}

static int select_values(struct catalog *catalog, const struct ckptfs_options *options,
			 struct ckptfs_error *err)
{
	size_t count = catalog->values.count;

	catalog->values.count = 0;
	for (size_t i = 0; i < count; i++) {
		struct value *value = catalog->values.items[i];

		if (!is_selected(options, value->name))
			continue;
		TRY(rename_entry(catalog, &options->strip, &catalog->value_names, value,
				 &value->name, &value->name_len, err));
		value->index = catalog->values.count++;
		catalog->values.items[value->index] = value;
	}
	return 0;
}

int catalog_select(struct catalog *catalog, const struct ckptfs_options *options,
		   struct ckptfs_error *err)
{
	TRY(check_globs(catalog, "select", &options->select, err));
	TRY(check_globs(catalog, "exclude", &options->exclude, err));
	TRY(check_globs(catalog, "keep", &options->keep, err));
	if (options->dtype)
		TRY(catalog_cast(catalog, options->dtype, err));
	for (size_t i = 0; options->keep.count && i < catalog->tensors.count; i++) {
		struct tensor *tensor = catalog->tensors.items[i];

		if (any_matches(&options->keep, tensor->name))
			tensor->dtype = tensor->stored;
	}
	if (!options->select.count && !options->exclude.count && !options->strip.count)
		return catalog_rename(catalog, &options->rename, err);
	catalog_forget_names(catalog);
	TRY(select_tensors(catalog, options, err));
	TRY(select_values(catalog, options, err));
	versions_strip(catalog, &options->strip);
	if ((options->select.count || options->exclude.count) && !catalog->tensors.count &&
	    !catalog->values.count)
		return error_set(err, EINVAL, "%s: select and exclude leave nothing",
				 catalog->path);
	return catalog_rename(catalog, &options->rename, err);
}
