#include "format/ranks.h"

#include "catalog/nesting.h"
#include "format/compare.h"
#include "format/faults.h"

#define ITEMS_AHEAD 256

/* What a later rank has of a tensor or else of a value. */
struct repeat {
	struct tensor *tensor;
	struct value *value;
	unsigned long rank;
	size_t first, end; /* the tensor's chunks */
	struct item blob;  /* the value's; without a store, it is the lowest rank's */
};

/* Where a rank's new entries and its repeats begin. */
struct turn {
	unsigned long rank;
	size_t tensors, values, repeats;
};

void ranks_free(struct ranks *ranks)
{
	comparer_close(&ranks->comparer);
	table_free(&ranks->memo);
	table_free(&ranks->differing);
	free(ranks->repeats.items);
	free(ranks->turns.items);
}

static void end_turn(const struct ranks *ranks)
{
	size_t i = ranks->turns.count ? ranks->turns.items[ranks->turns.count - 1].repeats : 0;

	for (; i < ranks->repeats.count; i++)
		if (ranks->repeats.items[i].tensor)
			ranks->repeats.items[i].end = ranks->repeats.items[i].tensor->chunks.count;
}

int ranks_begin(struct ranks *ranks, unsigned long rank, struct ckptfs_error *err)
{
	struct turn *turn;

	end_turn(ranks);
	turn = ARRAY_PUSH(&ranks->turns);
	if (!turn)
		return error_no_memory(err);
	*turn = (struct turn){ rank, ranks->catalog->tensors.count, ranks->catalog->values.count,
			       ranks->repeats.count };
	ranks->rank = rank;
	return 0;
}

static int add_repeat(struct ranks *ranks, struct repeat repeat, struct ckptfs_error *err)
{
	struct repeat *added = ARRAY_PUSH(&ranks->repeats);

	if (!added)
		return error_no_memory(err);
	*added = repeat;
	added->rank = ranks->rank;
	return 0;
}

/* `name` is the catalog's own copy. */
static int note_difference(struct ranks *ranks, const char *name, size_t len,
			   struct ckptfs_error *err)
{
	return table_put(&ranks->differing, name, len, name) == -ENOMEM ? error_no_memory(err) : 0;
}

static bool differs(const struct ranks *ranks, const char *name, size_t len)
{
	return table_get(&ranks->differing, name, len);
}

static int name_after_rank(struct buf *own, const char *name, size_t len, unsigned long rank,
			   struct ckptfs_error *err)
{
	buf_add(own, name, len);
	buf_printf(own, RANK_MARK "%lu", rank);
	return buf_check(own, err);
}

/* If a lower rank has taken the name, changes it to the current rank's own, which `own` holds. */
static int find_free_name(struct ranks *ranks, const char **name, size_t *len, struct buf *own,
			  struct ckptfs_error *err)
{
	const struct tensor *tensor = ranks ? catalog_tensor(ranks->catalog, *name, *len) : NULL;
	const struct value *value = ranks ? catalog_value(ranks->catalog, *name, *len) : NULL;

	if (!tensor && !value)
		return 0;
	TRY(note_difference(ranks, tensor ? tensor->name : value->name, *len, err));
	TRY(name_after_rank(own, *name, *len, ranks->rank, err));
	*name = own->data;
	*len = own->len;
	return 0;
}

int ranks_add_tensor(struct ranks *ranks, struct catalog *catalog, const char *where,
		     const char *name, size_t len, enum ckptfs_dtype dtype, int ndim,
		     const int64_t *shape, struct tensor **out, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf own = { 0 };

	*out = ranks ? catalog_tensor(catalog, name, len) : NULL;
	if (*out && tensor_is_like(*out, dtype, ndim, shape))
		return add_repeat(ranks, (struct repeat){ *out, .first = (*out)->chunks.count },
				  err);
	TRY(find_free_name(ranks, &name, &len, &own, err));
	return catalog_add_tensor(catalog, where, name, len, dtype, ndim, shape, out, err);
}

int ranks_add_value(struct ranks *ranks, struct catalog *catalog, const char *where,
		    const char *name, size_t len, struct value **out, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf own = { 0 };

	TRY(find_free_name(ranks, &name, &len, &own, err));
	return catalog_add_value(catalog, where, name, len, out, err);
}

int ranks_repeat_value(struct ranks *ranks, struct value *value, const struct item *blob,
		       struct ckptfs_error *err)
{
	return add_repeat(
		ranks, (struct repeat){ .value = value, .blob = blob ? *blob : (struct item){ 0 } },
		err);
}

/* ---- Comparing ---- */

/* A chunk, or a value's blob, and the lowest rank's of the same box. */
struct pair {
	const struct repeat *repeat;
	const struct chunk *lowest, *own; /* `own` is NULL for a value */
};

struct pairs {
	ARRAY(struct pair) all;
	struct table *starts; /* for each tensor, the first chunk that has each start */
	size_t tensor_count;
};

static void pairs_free(struct pairs *pairs)
{
	for (size_t i = 0; pairs->starts && i < pairs->tensor_count; i++)
		table_free(&pairs->starts[i]);
	free(pairs->starts);
	free(pairs->all.items);
}

static int add_pair(struct pairs *pairs, struct pair pair, struct ckptfs_error *err)
{
	struct pair *added = ARRAY_PUSH(&pairs->all);

	if (!added)
		return error_no_memory(err);
	*added = pair;
	return 0;
}

/* Chunks that share only their start overlap, which sealing refuses. */
static int pair_chunks(struct pairs *pairs, const struct repeat *repeat, struct ckptfs_error *err)
{
	const struct tensor *tensor = repeat->tensor;
	struct table *starts = &pairs->starts[tensor->index];
	size_t terms = (size_t)tensor->ndim * sizeof(int64_t);

	for (size_t i = starts->count ? repeat->first : 0; i < repeat->end; i++) {
		const struct chunk *own = &tensor->chunks.items[i];
		const struct chunk *lowest = table_get(starts, own->start, terms);

		if (!lowest && table_put(starts, own->start, terms, own))
			return error_no_memory(err);
		if (lowest && !memcmp(lowest->size, own->size, terms))
			TRY(add_pair(pairs, (struct pair){ repeat, lowest, own }, err));
	}
	return 0;
}

static int find_pairs(const struct ranks *ranks, struct pairs *pairs, struct ckptfs_error *err)
{
	pairs->tensor_count = ranks->catalog->tensors.count;
	pairs->starts = calloc(pairs->tensor_count + 1, sizeof(*pairs->starts));
	if (!pairs->starts)
		return error_no_memory(err);
	for (size_t i = 0; i < ranks->repeats.count; i++) {
		const struct repeat *repeat = &ranks->repeats.items[i];

		if (repeat->tensor)
			TRY(pair_chunks(pairs, repeat, err));
		else if (repeat->blob.store)
			TRY(add_pair(pairs,
				     (struct pair){ repeat,
						    repeat->value->blob.stored->chunks.items,
						    NULL },
				     err));
	}
	return 0;
}

static int compare_pair(struct ranks *ranks, const struct pair *pair, struct ckptfs_error *err)
{
	const struct repeat *repeat = pair->repeat;
	const char *name = pair->own ? repeat->tensor->name : repeat->value->name;
	size_t len = pair->own ? repeat->tensor->name_len : repeat->value->name_len;
	const struct chunk blob = { .item = repeat->blob };
	int same;

	if (differs(ranks, name, len))
		return 0;
	TRY(same = ranks->match(ranks, repeat->tensor, pair->lowest, pair->own ?: &blob, err));
	return same ? 0 : note_difference(ranks, name, len, err);
}

static struct file_range compared_part(const struct item *item)
{
	uint64_t len = item->length <= SMALL_ITEM ? item->length : LOCATE_PREFETCH;

	return (struct file_range){ item->store->file, item->offset + item->length - len, len };
}

static void fetch_ahead(struct io *io, const struct pair *pairs, size_t count)
{
	struct file_range ranges[2 * ITEMS_AHEAD];

	for (size_t i = 0; i < count; i++) {
		ranges[i] = compared_part(&pairs[i].lowest->item);
		ranges[count + i] =
			compared_part(pairs[i].own ? &pairs[i].own->item : &pairs[i].repeat->blob);
	}
	file_expect(io, ranges, 2 * count);
}

/* The items are scattered, so storage is asked for many at once. */
static int compare_all(struct ranks *ranks, struct ckptfs_error *err)
{
	CLEANUP(io_free) struct io ahead = { 0 };
	CLEANUP(pairs_free) struct pairs pairs = { 0 };

	TRY(find_pairs(ranks, &pairs, err));
	for (size_t i = 0; i < pairs.all.count; i++) {
		if (i % ITEMS_AHEAD == 0)
			fetch_ahead(&ahead, pairs.all.items + i,
				    MIN(ITEMS_AHEAD, pairs.all.count - i));
		TRY(compare_pair(ranks, &pairs.all.items[i], err));
	}
	return 0;
}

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

		if (tensor && differs(ranks, tensor->name, tensor->name_len))
			TRY(copy_tensor(ranks->catalog, &repeats[i], err));
		if (value && differs(ranks, value->name, value->name_len))
			TRY(copy_value(ranks->catalog, &repeats[i], err));
	}
	for (size_t i = ranks->repeats.count; i--;) {
		struct tensor *tensor = repeats[i].tensor;

		if (tensor && differs(ranks, tensor->name, tensor->name_len))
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

	if (!differs(ranks, *name, *len))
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

		if (!differs(ranks, tensor->name, tensor->name_len) || !is_sharded(tensor))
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
	TRY(ranks_begin(ranks, 0, err)); /* to mark the end of the last */
	TRY(compare_all(ranks, err));
	TRY(mark_partial(ranks, err));
	TRY(refuse_sharded(ranks, err));
	TRY(copy_repeats(ranks, err));
	TRY(rename_lowest(ranks, err));
	drop_nameless(ranks->catalog);
	return 0;
}
