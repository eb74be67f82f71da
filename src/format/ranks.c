#include "format/ranks.h"

#define ITEMS_AHEAD 256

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

bool ranks_differ(const struct ranks *ranks, const char *name, size_t len)
{
	return table_get(&ranks->differing, name, len);
}

int name_after_rank(struct buf *own, const char *name, size_t len, unsigned long rank,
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

	if (ranks_differ(ranks, name, len))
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
int ranks_compare(struct ranks *ranks, struct ckptfs_error *err)
{
	CLEANUP(io_free) struct io ahead = { 0 };
	CLEANUP(pairs_free) struct pairs pairs = { 0 };

	TRY(ranks_begin(ranks, 0, err)); /* to mark the end of the last */
	TRY(find_pairs(ranks, &pairs, err));
	for (size_t i = 0; i < pairs.all.count; i++) {
		if (i % ITEMS_AHEAD == 0)
			fetch_ahead(&ahead, pairs.all.items + i,
				    MIN(ITEMS_AHEAD, pairs.all.count - i));
		TRY(compare_pair(ranks, &pairs.all.items[i], err));
	}
	return 0;
}
