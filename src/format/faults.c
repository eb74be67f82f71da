#include "format/faults.h"

/* Until the options have had their say, such a tensor is a value with this for its blob. */
static const char unsupported[] = "unsupported";

int unsupported_add(struct catalog *catalog, const char *where, const char *name, size_t len,
		    const struct ckptfs_error *fault, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf message = { 0 };
	struct value *value = catalog_value(catalog, name, len);

	if (fault->code != ENOTSUP)
		return error_set(err, fault->code, "%s: tensor '%s': %s", where, name,
				 fault->message);
	if (value && value->blob.literal == unsupported)
		return 0; /* another part of it */
	TRY(catalog_add_value(catalog, where, name, len, &value, err));
	buf_printf(&message, "%s: tensor '%s': %s", where, value->name, fault->message);
	TRY(buf_check(&message, err));
	value->blob.literal = unsupported;
	value->text.literal = arena_copy(&catalog->arena, message.data, message.len);
	return value->text.literal ? 0 : error_no_memory(err);
}

int unsupported_check(const struct catalog *catalog, struct ckptfs_error *err)
{
	for (size_t i = 0; i < catalog->values.count; i++)
		if (catalog->values.items[i]->blob.literal == unsupported)
			return error_set(err, ENOTSUP, "%s; exclude it to read the rest",
					 catalog->values.items[i]->text.literal);
	return 0;
}

int blame_entry(struct ckptfs_error *err, int rc, const char *path, const char *kind,
		const char *name)
{
	const char *cause;
	size_t len;

	if (rc >= 0 || !err)
		return rc;
	len = strlen(path);
	cause = err->message;
	if (!strncmp(cause, path, len) && !strncmp(cause + len, ": ", 2))
		cause += len + 2;
	return error_set(err, -rc, "%s: %s '%s': %s", path, kind, name, cause);
}
