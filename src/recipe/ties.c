#include "recipe/ties.h"

#include "catalog/chunk_index.h"
#include "format/compare.h"
#include "format/pack/delta.h"

#define SAMPLED_ROWS 8

/* Where a row begins. */
struct row {
	const struct tensor *tensor;
	int64_t number;
	struct chunk *chunk; /* NULL in a hole */
};

/* Asks for the ends of all items that must be located, which a server would give one by one. */
static void expect_items(struct io *io, const struct row *rows)
{
	struct file_range ranges[4 * SAMPLED_ROWS];
	size_t count = 0;

	for (const struct row *row = rows; row < rows + 2 * SAMPLED_ROWS; row++) {
		const struct item *item =
			row->chunk && !row->chunk->layout ? &row->chunk->item : NULL;
		uint64_t len = item ? MIN(item->length, LOCATE_PREFETCH) : 0;

		if (!item)
			continue;
		ranges[count++] = (struct file_range){ item->store->file, item->offset, len };
		ranges[count++] = (struct file_range){ item->store->file,
						       item->offset + item->length - len, len };
	}
	file_expect(io, ranges, count);
}

/* 1 with the row's first `*out->size` bytes, or 0 if it would take an engine to read them. */
static int open_row(const struct catalog *catalog, const struct row *row, struct io *io,
		    struct source *out, struct ckptfs_error *err)
{
	struct chunk *chunk = row->chunk;
	int64_t cell = dtypes[row->tensor->stored].cell_size, skipped;
	const struct store_codec *codec;
	const struct layout *layout;

	if (!chunk)
		return 0;
	if (!chunk->layout) {
		*out = source_of_store(chunk->item.store, io, chunk->item.offset,
				       chunk->item.length);
		TRY(catalog->locate(catalog, row->tensor, chunk, out, err));
	}
	layout = chunk->layout;
	codec = layout->store->codec;
	skipped = row->number - chunk->start[0];
	if (layout->fixups || layout->strides[1] != cell ||
	    (codec && (codec->has_base || (codec->sequential && skipped))))
		return 0;
	*out = source_of_store(layout->store, io,
			       layout->offset + (uint64_t)(skipped * layout->strides[0]),
			       (uint64_t)(chunk->size[1] * cell));
	return 1;
}

static int rows_differ(const struct catalog *catalog, const struct row *pair,
		       struct comparer *comparer, struct ckptfs_error *err)
{
	struct source a, b;
	int rc = open_row(catalog, &pair[0], &comparer->a, &a, err);

	if (rc > 0)
		rc = open_row(catalog, &pair[1], &comparer->b, &b, err);
	if (rc <= 0)
		return rc;
	TRY(rc = sources_match(&a, 0, &b, 0, MIN(a.size, b.size), err));
	TRY(io_check(&comparer->a, err));
	TRY(io_check(&comparer->b, err));
	return !rc;
}

static int samples_differ(const struct catalog *catalog, const struct tensor *a,
			  const struct tensor *b, struct ckptfs_error *err)
{
	CLEANUP(comparer_close) struct comparer comparer = { 0 };
	struct row rows[2 * SAMPLED_ROWS];
	int rc = 0;

	for (int i = 0; i < 2 * SAMPLED_ROWS; i++) {
		rows[i] = (struct row){ i % 2 ? b : a,
					i / 2 * (a->shape[0] - 1) / (SAMPLED_ROWS - 1), NULL };
		rows[i].chunk = chunk_index_any(rows[i].tensor, (int64_t[]){ rows[i].number, 0 },
						(int64_t[]){ 1, 1 });
	}
	expect_items(&comparer.a, rows);
	for (int i = 0; i < 2 * SAMPLED_ROWS && !rc; i += 2)
		rc = rows_differ(catalog, &rows[i], &comparer, err);
	return rc;
}

int matrices_differ(const struct catalog *catalog, const struct tensor *a, const struct tensor *b,
		    struct ckptfs_error *err)
{
	while (a && b && a->tied_to != b->tied_to && tensor_is_like(a, b->stored, 2, b->shape)) {
		if (!delta_base(catalog))
			return samples_differ(catalog, a, b, err);
		catalog = delta_base(catalog);
		a = catalog_tensor(catalog, a->stored_name, a->stored_name_len);
		b = catalog_tensor(catalog, b->stored_name, b->stored_name_len);
	}
	return 0;
}
