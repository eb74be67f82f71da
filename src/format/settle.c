#include "format/settle.h"

#include "catalog/nesting.h"
#include "format/faults.h"

/* ---- Entries that some ranks lack ---- */

static bool is_sharded(const struct tensor *tensor)
{
	for (size_t i = 0; i < tensor->chunks.count; i++)
		if (box_volume(tensor->ndim, tensor->chunks.items[i].size) !=
		    box_volume(tensor->ndim, tensor->shape))
			return true;
	return false;
}

/* For each tensor, and then for each value. */
struct rolls {
	struct roll {
		size_t savers;
		struct buf later; /* the ranks after the lowest, each after a comma */
	} * items;
	size_t count;
};

static void rolls_free(struct rolls *rolls)
{
	for (size_t i = 0; rolls->items && i < rolls->count; i++)
		buf_free(&rolls->items[i].later);
	free(rolls->items);
}

static struct roll *roll_of(const struct ranks *ranks, const struct rolls *rolls,
			    const struct repeat *repeat)
{
	return rolls->items + (repeat->tensor ?
				       repeat->tensor->index :
				       ranks->catalog->tensors.count + repeat->value->index);
}

/* The last turn only marks the end, and a roll does not count the lowest rank. */
static bool is_full(const struct ranks *ranks, const struct roll *roll)
{
	return roll->savers + 2 >= ranks->turns.count;
}

static int note_savers(const struct ranks *ranks, unsigned long lowest, const struct roll *roll,
		       const char **nesting, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf text = { 0 };

	if (is_full(ranks, roll))
		return 0;
	TRY(buf_check(&roll->later, err));
	buf_printf(&text, "%s@%lu%s/%lu", *nesting ?: "", lowest, roll->later.data ?: "",
		   ranks->turns.items[ranks->turns.count - 2].rank + 1);
	TRY(buf_check(&text, err));
	return catalog_keep_nesting(ranks->catalog, text.data, text.len, nesting, err);
}

/* Ends their nestings with who saved them, so that a rank's container gets no other's items. */
static int mark_partial(const struct ranks *ranks, struct ckptfs_error *err)
{
	const struct catalog *catalog = ranks->catalog;
	const struct repeat *repeats = ranks->repeats.items;
	size_t tensors = catalog->tensors.count;
	CLEANUP(rolls_free) struct rolls rolls = { .count = tensors + catalog->values.count };

	if (ranks->turns.count <= 2)
		return 0;
	rolls.items = calloc(rolls.count + 1, sizeof(*rolls.items));
	if (!rolls.items)
		return error_no_memory(err);
	for (size_t i = 0; i < ranks->repeats.count; i++)
		roll_of(ranks, &rolls, &repeats[i])->savers++;
	for (size_t i = 0; i < ranks->repeats.count; i++) {
		struct roll *roll = roll_of(ranks, &rolls, &repeats[i]);

		if (!is_full(ranks, roll))
			buf_printf(&roll->later, ",%lu", repeats[i].rank);
	}
	for (size_t t = 0; t + 1 < ranks->turns.count; t++) {
		const struct turn *turn = &ranks->turns.items[t];

		for (size_t i = turn->tensors; i < turn[1].tensors; i++)
			if (!is_sharded(catalog->tensors.items[i]))
				TRY(note_savers(ranks, turn->rank, &rolls.items[i],
						&catalog->tensors.items[i]->nesting, err));
		for (size_t i = turn->values; i < turn[1].values; i++)
			TRY(note_savers(ranks, turn->rank, &rolls.items[tensors + i],
					&catalog->values.items[i]->nesting, err));
	}
	return 0;
}

/* ---- Parting ---- */

static int copy_tensor(struct catalog *catalog, const struct repeat *repeat,
		       struct ckptfs_error *err)
{
	struct tensor *from = repeat->tensor, *own;
	CLEANUP(buf_free) struct buf name = { 0 };

	TRY(name_after_rank(&name, from->name, from->name_len, repeat->rank, err));
	TRY(catalog_add_tensor(catalog, catalog->path, name.data, name.len, from->stored,
			       from->ndim, from->shape, &own, err));
	own->nesting = from->nesting;
	for (size_t i = repeat->first; i < repeat->end; i++) {
		struct chunk *chunk = ARRAY_PUSH(&own->chunks);

		if (!chunk)
			return error_no_memory(err);
		memcpy(chunk, &from->chunks.items[i], sizeof(*chunk));
		from->chunks.items[i].layout = NULL;
	}
	return 0;
}

static int copy_value(struct catalog *catalog, const struct repeat *repeat,
		      struct ckptfs_error *err)
{
	const struct item *blob = &repeat->blob;
	const struct value *from = repeat->value;
	CLEANUP(buf_free) struct buf name = { 0 };
	struct value *own, added;

	TRY(name_after_rank(&name, from->name, from->name_len, repeat->rank, err));
	TRY(catalog_add_value(catalog, catalog->path, name.data, name.len, &own, err));
	added = *own;
	*own = *from;
	own->name = added.name;
	own->name_len = added.name_len;
	own->index = added.index;
	if (!blob->store)
		return 0;
	return blame_entry(err,
			   catalog_store_bytes(catalog, blob->store, blob->offset, blob->length,
					       &own->blob, err),
			   blob->store->file->path, "value", from->name);
}

/* Gives the later ranks their entries, and leaves the lowest rank's chunks in the first. */
static int copy_repeats(const struct ranks *ranks, struct ckptfs_error *err)
{
	const struct repeat *repeats = ranks->repeats.items;

	for (size_t i = 0; i < ranks->repeats.count; i++) {
		const struct tensor *tensor = repeats[i].tensor;
		const struct value *value = repeats[i].value;

		if (tensor && ranks_differ(ranks, tensor->name, tensor->name_len))
			TRY(copy_tensor(ranks->catalog, &repeats[i], err));
		if (value && ranks_differ(ranks, value->name, value->name_len))
			TRY(copy_value(ranks->catalog, &repeats[i], err));
	}
	for (size_t i = ranks->repeats.count; i--;) {
		struct tensor *tensor = repeats[i].tensor;

		if (tensor && ranks_differ(ranks, tensor->name, tensor->name_len))
			tensor->chunks.count = repeats[i].first;
	}
	return 0;
}

static int rename_if_differing(const struct ranks *ranks, unsigned long rank, struct table *names,
			       void *entry, const char **name, size_t *len,
			       struct ckptfs_error *err)
{
	struct catalog *catalog = ranks->catalog;
	CLEANUP(buf_free) struct buf own = { 0 };
	const char *copy;

	if (!ranks_differ(ranks, *name, *len))
		return 0;
	TRY(name_after_rank(&own, *name, *len, rank, err));
	if (own.len > MAX_NAME_LEN || catalog_tensor(catalog, own.data, own.len) ||
	    catalog_value(catalog, own.data, own.len))
		return error_set(err, EBADMSG, "%s: the name '%s' is taken or too long",
				 catalog->path, own.data);
	copy = arena_copy(&catalog->arena, own.data, own.len);
	if (!copy)
		return error_no_memory(err);
	table_remove(names, *name, *len);
	*name = copy;
	*len = own.len;
	return table_put(names, *name, *len, entry) ? error_no_memory(err) : 0;
}

/* Names the first entries after the rank that added them. */
static int rename_lowest(const struct ranks *ranks, struct ckptfs_error *err)
{
	struct catalog *catalog = ranks->catalog;

	for (size_t t = 0; t + 1 < ranks->turns.count; t++) {
		const struct turn *turn = &ranks->turns.items[t];

		for (size_t i = turn->tensors; i < turn[1].tensors; i++) {
			struct tensor *tensor = catalog->tensors.items[i];

			TRY(rename_if_differing(ranks, turn->rank, &catalog->tensor_names, tensor,
						&tensor->name, &tensor->name_len, err));
		}
		for (size_t i = turn->values; i < turn[1].values; i++) {
			struct value *value = catalog->values.items[i];

			TRY(rename_if_differing(ranks, turn->rank, &catalog->value_names, value,
						&value->name, &value->name_len, err));
		}
	}
	return 0;
}

/* No rank has all of a sharded tensor, so one whose copies differ has no right value. */
static int refuse_sharded(struct ranks *ranks, struct ckptfs_error *err)
{
	struct catalog *catalog = ranks->catalog;
	struct ckptfs_error fault;

	error_format(&fault, ENOTSUP, "it is sharded, and ranks that should agree on it do not");
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];

		if (!ranks_differ(ranks, tensor->name, tensor->name_len) || !is_sharded(tensor))
			continue;
		table_remove(&ranks->differing, tensor->name, tensor->name_len);
		table_remove(&catalog->tensor_names, tensor->name, tensor->name_len);
		TRY(unsupported_add(catalog, catalog->path, tensor->name, tensor->name_len, &fault,
				    err));
	}
	return 0;
}

static void drop_nameless(struct catalog *catalog)
{
	size_t count = catalog->tensors.count;

	catalog->tensors.count = 0;
	for (size_t i = 0; i < count; i++) {
		struct tensor *tensor = catalog->tensors.items[i];

		if (!catalog_tensor(catalog, tensor->name, tensor->name_len))
			continue;
		tensor->index = tensor->stored_index = catalog->tensors.count++;
		catalog->tensors.items[tensor->index] = tensor;
	}
}

int ranks_settle(struct ranks *ranks, struct ckptfs_error *err)
{
	TRY(ranks_compare(ranks, err));
	TRY(mark_partial(ranks, err));
	TRY(refuse_sharded(ranks, err));
	TRY(copy_repeats(ranks, err));
	TRY(rename_lowest(ranks, err));
	drop_nameless(ranks->catalog);
	return 0;
}
