#include "catalog/derive.h"

#include "catalog/chunk_index.h"
#include "catalog/nesting.h"

int catalog_alias_tensor(struct catalog *catalog, const char *name, size_t len,
			 const struct tensor *tensor, struct tensor **out, struct ckptfs_error *err)
{
	struct tensor *alias = arena_copy(&catalog->arena, tensor, sizeof(*tensor));

	name = arena_copy(&catalog->arena, name, len);
	if (!alias || !name)
		return error_no_memory(err);
	alias->name = name;
	alias->name_len = len;
	alias->nesting = FLAT_NESTING;
	*out = alias;
	return 0;
}

int catalog_list_only(struct catalog *catalog, struct tensor_list *tensors,
		      struct ckptfs_error *err)
{
	/* By the index of the tensor that they were tied to. */
	AUTO_FREE struct tensor **firsts =
		calloc(catalog->tensors.count + 1, sizeof(struct tensor *));

	if (!firsts)
		return error_no_memory(err);
	tensor_list_free(&catalog->tensors);
	catalog->tensors = *tensors;
	*tensors = (struct tensor_list){ 0 };
	catalog->values.count = 0;
	buf_free(&catalog->versions);
	table_free(&catalog->tensor_names);
	table_free(&catalog->value_names);
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		struct tensor *tensor = catalog->tensors.items[i];

		if (tensor->tied_to != tensor) {
			struct tensor **first = &firsts[tensor->tied_to->index];

			tensor->tied_to = *first = *first ?: tensor;
		}
		tensor->index = i;
		if (table_put(&catalog->tensor_names, tensor->name, tensor->name_len, tensor))
			return error_no_memory(err);
	}
	return 0;
}

int chunk_place_derived(const struct tensor *tensor, struct chunk *chunk, struct ckptfs_error *err)
{
	const struct derivation *from = chunk->from;
	const struct layout *layout = from->chunk->layout;
	int fixed = from->tensor->ndim - tensor->ndim;
	int64_t strides[CKPTFS_MAX_DIMS];
	uint64_t offset = layout->offset;

	for (int d = 0; d < from->tensor->ndim; d++)
		offset += (uint64_t)from->first[d] * (uint64_t)layout->strides[d];
	for (int d = 0; d < tensor->ndim; d++)
		strides[d] =
			layout->strides[fixed + d] * (d || chunk->size[0] == 1 ? 1 : from->step);
	return chunk_place(tensor, chunk, layout->store, offset, UINT64_MAX, strides,
			   layout->fixups, err);
}

struct cutting {
	struct catalog *catalog;
	struct tensor *tensor;
	const struct excerpt *excerpt;
	struct ckptfs_error *err;
};

/* How many of the excerpt's rows lie before a row of the source. */
static int64_t rows_before(const struct excerpt *excerpt, int64_t row)
{
	uint64_t passed = (uint64_t)MAX(row - excerpt->first, 0);

	return MIN((int64_t)div_up(passed, (uint64_t)excerpt->step), excerpt->count);
}

static int cut_chunk(void *arg, struct chunk *source)
{
	const struct cutting *cutting = arg;
	const struct excerpt *excerpt = cutting->excerpt;
	int ndim = excerpt->source->ndim, fixed = ndim - cutting->tensor->ndim;
	int64_t low = rows_before(excerpt, source->start[fixed]);
	int64_t high = rows_before(excerpt, source->start[fixed] + source->size[fixed]);
	struct derivation *from;
	struct chunk *chunk;
	struct box box;

	box_set(&box, cutting->tensor->ndim, source->start + fixed, source->size + fixed);
	box.start[0] = excerpt->to + low;
	box.size[0] = high - low;
	TRY(catalog_add_chunk(cutting->catalog, cutting->tensor, box.start, box.size, &source->item,
			      &chunk, cutting->err));
	if (!chunk)
		return 0;
	from = arena_alloc(&cutting->catalog->arena,
			   sizeof(*from) + (size_t)ndim * sizeof(int64_t));
	if (!from)
		return error_no_memory(cutting->err);
	from->tensor = excerpt->source;
	from->chunk = source;
	from->step = excerpt->step;
	for (int d = 0; d < fixed; d++)
		from->first[d] = excerpt->indexes[d] - source->start[d];
	from->first[fixed] = excerpt->first + low * excerpt->step - source->start[fixed];
	chunk->from = from;
	chunk->origin = source->origin;
	return source->layout ? chunk_place_derived(cutting->tensor, chunk, cutting->err) : 0;
}

int tensor_add_excerpt(struct catalog *catalog, struct tensor *tensor,
		       const struct excerpt *excerpt, struct ckptfs_error *err)
{
	const struct tensor *source = excerpt->source;
	struct cutting cutting = { catalog, tensor, excerpt, err };
	int fixed = source->ndim - tensor->ndim;
	struct box box;

	box_set(&box, source->ndim, NULL, source->shape);
	for (int d = 0; d < fixed; d++) {
		box.start[d] = excerpt->indexes[d];
		box.size[d] = 1;
	}
	box.start[fixed] = excerpt->first;
	box.size[fixed] = (excerpt->count - 1) * excerpt->step + 1;
	return chunk_index_find(source, box.start, box.size, cut_chunk, &cutting);
}
