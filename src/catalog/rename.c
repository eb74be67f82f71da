#include "catalog/rename.h"

#include "base/rename.h"
#include "catalog/build.h"
#include "catalog/nesting.h"

struct pass {
	struct catalog *catalog;
	struct rename rename;
	struct buf text;
	bool matched;
	struct ckptfs_error *err;
};

static void pass_free(struct pass *pass)
{
	rename_free(&pass->rename);
	buf_free(&pass->text);
}

/* A new name is one key, since the old keys are no longer in it. */
static int rename_entry(struct pass *pass, const char **name, size_t *len, const char **nesting)
{
	bool matches;

	pass->text.len = 0;
	matches = rename_apply(&pass->rename, *name, *len, &pass->text);
	TRY(buf_check(&pass->text, pass->err));
	if (!matches)
		return 0;
	if (pass->text.len > MAX_NAME_LEN)
		return error_set(pass->err, EFBIG,
				 "%s: rename makes '%.40s...' longer than %" PRIu64 " bytes",
				 pass->catalog->path, *name, MAX_NAME_LEN);
	pass->matched = true;
	*name = arena_copy(&pass->catalog->arena, pass->text.data, *len = pass->text.len);
	*nesting = FLAT_NESTING;
	return *name ? 0 : error_no_memory(pass->err);
}

static int rename_all(struct catalog *catalog, const char *text, struct ckptfs_error *err)
{
	CLEANUP(pass_free) struct pass pass = { .catalog = catalog, .err = err };

	TRY(rename_parse(&pass.rename, text, err));
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		struct tensor *it = catalog->tensors.items[i];

		TRY(rename_entry(&pass, &it->name, &it->name_len, &it->nesting));
	}
	for (size_t i = 0; i < catalog->values.count; i++) {
		struct value *it = catalog->values.items[i];

		TRY(rename_entry(&pass, &it->name, &it->name_len, &it->nesting));
	}
	return pass.matched ?
		       0 :
		       error_set(err, EINVAL, "%s: rename=%s matches nothing", catalog->path, text);
}

static int enter(struct catalog *catalog, struct table *names, const char *name, size_t len,
		 void *entry, struct ckptfs_error *err)
{
	if (catalog_tensor(catalog, name, len) || catalog_value(catalog, name, len))
		return error_set(err, EINVAL, "%s: after rename, two entries are both named '%s'",
				 catalog->path, name);
	return table_put(names, name, len, entry) ? error_no_memory(err) : 0;
}

int catalog_rename(struct catalog *catalog, const struct string_list *renames,
		   struct ckptfs_error *err)
{
	if (!renames->count)
		return 0;
	for (size_t i = 0; i < renames->count; i++)
		TRY(rename_all(catalog, renames->items[i], err));
	catalog_forget_names(catalog);
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		struct tensor *it = catalog->tensors.items[i];

		TRY(enter(catalog, &catalog->tensor_names, it->name, it->name_len, it, err));
	}
	for (size_t i = 0; i < catalog->values.count; i++) {
		struct value *it = catalog->values.items[i];

		TRY(enter(catalog, &catalog->value_names, it->name, it->name_len, it, err));
	}
	return 0;
}
