#include "format/reader.h"

void comparer_close(struct comparer *comparer)
{
	io_free(&comparer->a);
	io_free(&comparer->b);
}

int sources_match(const struct source *a, uint64_t a_offset, const struct source *b,
		  uint64_t b_offset, uint64_t len, struct ckptfs_error *err)
{
	size_t step = MIN(len, 256 * KIB);
	AUTO_FREE uint8_t *bytes = malloc(2 * step + 1);

	if (!bytes)
		return error_no_memory(err);
	for (uint64_t at = 0; at < len; at += step) {
		size_t part = MIN(step, len - at);

		TRY(source_read(a, bytes, part, a_offset + at, err));
		TRY(source_read(b, bytes + step, part, b_offset + at, err));
		if (memcmp(bytes, bytes + step, part) != 0)
			return 0;
	}
	return 1;
}

int items_match(struct comparer *comparer, const struct item *a, const struct item *b, uint64_t len,
		struct ckptfs_error *err)
{
	struct source left, right;

	left = source_of_file(a->store->file, &comparer->a);
	right = source_of_file(b->store->file, &comparer->b);
	return sources_match(&left, a->offset, &right, b->offset, len, err);
}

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
