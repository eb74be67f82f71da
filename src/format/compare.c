#include "format/compare.h"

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
