/* The summary: totals, then a row for each tensor, then the values and assets. */
#include "view/summary.h"

#include "format/pack/delta.h"
#include "view/columns.h"
#include "view/fold.h"
#include "view/terms.h"
#include "view/view.h"

/* Values may have to be read and rendered, so only those with the shortest names are shown. */
#define MAX_VALUES_SHOWN 64
#define MAX_TEXT_SHOWN 60
#define MAX_BLOB_READ (8 * KIB)

static void add_count(struct buf *out, size_t count, const char *noun)
{
	buf_printf(out, "%zu %s%s", count, noun, count == 1 ? "" : "s");
}

struct totals catalog_totals(const struct catalog *catalog)
{
	struct totals totals = { 0 };

	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];

		if (tensor->tied_to == tensor)
			totals.bytes += tensor_bytes(tensor);
		totals.chunks += tensor->chunks.count;
		totals.incomplete += tensor->has_holes;
	}
	return totals;
}

static void add_totals(struct buf *out, const struct catalog *catalog)
{
	struct totals totals = catalog_totals(catalog);

	buf_printf(out, "%s checkpoint: %s in ", catalog->format, human_size(totals.bytes).text);
	add_count(out, catalog->tensors.count, "tensor");
	if (totals.incomplete)
		buf_printf(out, " (%zu incomplete)", totals.incomplete);
	buf_puts(out, ", ");
	add_count(out, totals.chunks, "chunk");
	if (catalog->values.count) {
		buf_puts(out, ", ");
		add_count(out, catalog->values.count, "value");
	}
	buf_puts(out, "\n");
}

/* `name` stands for `count` tensors like this one. */
static void add_row(struct columns *table, const struct tensor *tensor, const char *name,
		    size_t len, size_t count, struct buf *scratch)
{
	bool tied = tensor->tied_to != tensor;

	columns_text(table, name, len);
	columns_printf(table, "%s", dtypes[tensor->dtype].name);
	scratch->len = 0;
	buf_puts(scratch, "[");
	add_terms(scratch, tensor->ndim, tensor->shape, ", ");
	buf_puts(scratch, "]");
	columns_text(table, scratch->data, scratch->len);
	if (count > 1)
		columns_printf(table, "%zu x %s", count, human_size(tensor_bytes(tensor)).text);
	else
		columns_printf(table, "%s", human_size(tensor_bytes(tensor)).text);
	columns_printf(table, "%zu", tensor->chunks.count);
	if (tensor->has_holes)
		columns_printf(table, "incomplete");
	else if (tied)
		columns_printf(table, "= %s", tensor->tied_to->name);
	columns_end_row(table, tensor->has_holes ? ROW_BAD : tied ? ROW_FAINT : ROW_PLAIN);
}

static int add_folded_rows(struct columns *table, const struct catalog *catalog,
			   struct buf *scratch, struct ckptfs_error *err)
{
	CLEANUP(fold_free) struct fold fold = { 0 };
	CLEANUP(buf_free) struct buf name = { 0 };

	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];
		uint64_t kind[] = { tensor->dtype, tensor->chunks.count, tensor->has_holes,
				    tensor->tied_to == tensor ? 0 : tensor->tied_to->index + 1 };

		scratch->len = 0;
		buf_add(scratch, kind, sizeof(kind));
		buf_add(scratch, tensor->shape, (size_t)tensor->ndim * sizeof(*tensor->shape));
		if (!fold_add(&fold, tensor->name, tensor->name_len, scratch->data, scratch->len))
			return error_no_memory(err);
	}
	for (size_t i = 0; i < fold.groups.count; i++) {
		const struct fold_group *group = fold.groups.items[i];

		name.len = 0;
		fold_name(group, &name);
		add_row(table, catalog->tensors.items[group->first], name.data, name.len,
			group->count, scratch);
	}
	return buf_check(&name, err);
}

static int add_tensors(struct buf *out, const struct catalog *catalog, unsigned look,
		       struct ckptfs_error *err)
{
	CLEANUP(columns_free) struct columns table = { .align = "lllrrl", .look = look };
	CLEANUP(buf_free) struct buf scratch = { 0 };

	columns_heading(&table, "TENSOR\tDTYPE\tSHAPE\tSIZE\tCHUNKS");
	if (look & LOOK_FOLD && catalog->tensors.count > FOLD_ABOVE) {
		TRY(add_folded_rows(&table, catalog, &scratch, err));
	} else {
		for (size_t i = 0; i < catalog->tensors.count; i++) {
			const struct tensor *tensor = catalog->tensors.items[i];

			add_row(&table, tensor, tensor->name, tensor->name_len, 1, &scratch);
		}
	}
	TRY(buf_check(&scratch, err));
	buf_puts(out, "\n");
	return columns_print(&table, out, err);
}

struct short_values {
	struct engine *engine;
	const struct catalog *catalog;
	struct short_value {
		const struct value *value;
		char text[MAX_TEXT_SHOWN + 1];
	} items[MAX_VALUES_SHOWN + 1]; /* by the length of their names */
	size_t count;
};

/* One that cannot be read says why when it is asked for by name. */
static int read_short(void *arg, size_t index, struct ckptfs_error *err)
{
	struct short_values *shown = arg;
	struct short_value *item = &shown->items[index];
	const struct value *value = item->value;
	CLEANUP(view_freep) struct view *view = NULL;
	CLEANUP(buf_free) struct buf text = { 0 };

	if ((bytes_exist(&value->text) ? value->text.size : value->blob.size) <= MAX_BLOB_READ &&
	    view_value(shown->engine, shown->catalog, value, &view, err) == 0 &&
	    view_read_all(view, shown->engine, &text, err) == 0 && text.len <= sizeof(item->text))
		memcpy(item->text, text.data, text.len - 1);
	return 0;
}

static int find_short(struct short_values *shown, struct ckptfs_error *err)
{
	for (size_t i = 0; i < shown->catalog->values.count; i++) {
		const struct value *value = shown->catalog->values.items[i];
		size_t at = shown->count;

		for (; at && shown->items[at - 1].value->name_len > value->name_len; at--)
			shown->items[at].value = shown->items[at - 1].value;
		shown->items[at].value = value;
		shown->count = MIN(shown->count + 1, MAX_VALUES_SHOWN);
	}
	return workers_for(shown->engine->workers, shown->count, shown->engine->settings.threads,
			   read_short, shown, NULL, err);
}

static void add_short(struct columns *table, const struct short_values *shown,
		      const struct value *value)
{
	for (const struct short_value *it = shown->items; it < shown->items + shown->count; it++)
		if (it->value == value && *it->text)
			columns_text(table, it->text, strlen(it->text));
}

static int add_values(struct buf *out, struct engine *engine, const struct catalog *catalog,
		      unsigned look, struct ckptfs_error *err)
{
	CLEANUP(columns_free) struct columns table = { .align = "ll", .look = look };
	struct short_values shown = { engine, .catalog = catalog };
	CLEANUP(fold_free) struct fold fold = { 0 };
	CLEANUP(buf_free) struct buf name = { 0 };
	bool folded = look & LOOK_FOLD && catalog->values.count > FOLD_ABOVE;

	/* Each is a kind of its own unless the list is folded. */
	for (size_t i = 0; i < catalog->values.count; i++)
		if (!fold_add(&fold, catalog->values.items[i]->name,
			      catalog->values.items[i]->name_len, &i, folded ? 0 : sizeof(i)))
			return error_no_memory(err);
	TRY(find_short(&shown, err));
	columns_heading(&table, "VALUE");
	for (size_t i = 0; i < fold.groups.count; i++) {
		name.len = 0;
		fold_name(fold.groups.items[i], &name);
		columns_text(&table, name.data, name.len);
		if (fold.groups.items[i]->count == 1)
			add_short(&table, &shown,
				  catalog->values.items[fold.groups.items[i]->first]);
		columns_end_row(&table, ROW_PLAIN);
	}
	TRY(buf_check(&name, err));
	buf_puts(out, "\n");
	return columns_print(&table, out, err);
}

static int add_assets(struct buf *out, const struct catalog *catalog, unsigned look,
		      struct ckptfs_error *err)
{
	CLEANUP(columns_free) struct columns table = { .align = "lr", .look = look };

	columns_heading(&table, "ASSET\tSIZE");
	for (size_t i = 0; i < catalog->assets.count; i++) {
		const struct asset *asset = catalog->assets.items[i];

		columns_printf(&table, "%s", asset->name);
		columns_printf(&table, "%s", human_size(asset->bytes.size).text);
		columns_end_row(&table, ROW_PLAIN);
	}
	buf_puts(out, "\n");
	return columns_print(&table, out, err);
}

static int add_chain(struct buf *out, const struct catalog *catalog, unsigned look,
		     struct ckptfs_error *err)
{
	CLEANUP(columns_free) struct columns table = { .align = "llrr", .look = look };

	columns_heading(&table, "CHAIN\tFORMAT\tSTORED\tCHANGED");
	for (const struct catalog *link = catalog; link; link = delta_base(link)) {
		columns_printf(&table, "%s", link->path);
		columns_printf(&table, "%s", delta_base(link) ? "delta" : link->format);
		columns_printf(&table, "%s", human_size(delta_own_bytes(link)).text);
		if (delta_base(link))
			columns_printf(&table, "%.2f%%", 100 * delta_share_changed(link));
		columns_end_row(&table, ROW_PLAIN);
	}
	buf_puts(out, "\n");
	return columns_print(&table, out, err);
}

int summary_print(struct engine *engine, const struct catalog *catalog, unsigned look,
		  struct buf *out, struct ckptfs_error *err)
{
	add_totals(out, catalog);
	if (delta_base(catalog))
		TRY(add_chain(out, catalog, look, err));
	if (catalog->tensors.count)
		TRY(add_tensors(out, catalog, look, err));
	if (catalog->values.count)
		TRY(add_values(out, engine, catalog, look, err));
	if (catalog->assets.count)
		TRY(add_assets(out, catalog, look, err));
	return buf_check(out, err);
}

int view_summary(struct engine *engine, const struct catalog *catalog, struct view **out,
		 struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf text = { 0 };

	TRY(summary_print(engine, catalog, 0, &text, err));
	return view_text(&text, out, err);
}
