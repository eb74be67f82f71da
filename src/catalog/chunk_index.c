/*
 * A bounding-box tree. Each node halves its chunks along the dimension that separates them best,
 * so it serves any tiling, not only grids. Nodes are numbered as in a binary heap.
 */
#include "catalog/chunk_index.h"

#define LEAF_CHUNKS 8

struct chunk_index {
	uint32_t *order; /* chunk numbers; a node covers a range of these */
	int64_t *bounds; /* for each node, a start and a size */
};

struct node {
	size_t number, begin, end;
};

static bool is_leaf(struct node node)
{
	return node.end - node.begin <= LEAF_CHUNKS;
}

static struct node child(struct node node, bool right)
{
	size_t middle = (node.begin + node.end) / 2;

	return right ? (struct node){ 2 * node.number + 2, middle, node.end } :
		       (struct node){ 2 * node.number + 1, node.begin, middle };
}

static int64_t *bounds_of(const struct tensor *tensor, struct node node)
{
	return tensor->chunk_index->bounds + node.number * 2 * (size_t)tensor->ndim;
}

static struct chunk *chunk_at(const struct tensor *tensor, size_t position)
{
	return &tensor->chunks.items[tensor->chunk_index ? tensor->chunk_index->order[position] :
							   position];
}

/* Sets the node's bounds, and returns the dimension along which most chunks lie side by side. */
static int measure(const struct tensor *tensor, struct node node)
{
	int64_t *bounds = bounds_of(tensor, node);
	double most = 0;
	int best = 0;

	for (int d = 0; d < tensor->ndim; d++) {
		int64_t low = INT64_MAX, high = 0;
		double sizes = 0;

		for (size_t i = node.begin; i < node.end; i++) {
			const struct chunk *chunk = chunk_at(tensor, i);

			low = MIN(low, chunk->start[d]);
			high = MAX(high, chunk->start[d] + chunk->size[d]);
			sizes += (double)chunk->size[d];
		}
		bounds[d] = low;
		bounds[tensor->ndim + d] = high - low;
		if ((double)(high - low) / sizes > most) {
			most = (double)(high - low) / sizes;
			best = d;
		}
	}
	return best;
}

struct axis {
	const struct chunk *chunks;
	int dim;
};

static int compare_along(const void *a, const void *b, void *arg)
{
	const struct axis *axis = arg;

	return COMPARE(axis->chunks[*(const uint32_t *)a].start[axis->dim],
		       axis->chunks[*(const uint32_t *)b].start[axis->dim]);
}

static void build(const struct tensor *tensor, struct node node, int sorted_along)
{
	struct axis axis = { tensor->chunks.items, measure(tensor, node) };

	if (is_leaf(node))
		return;
	if (axis.dim != sorted_along)
		qsort_r(tensor->chunk_index->order + node.begin, node.end - node.begin,
			sizeof(uint32_t), compare_along, &axis);
	build(tensor, child(node, false), axis.dim);
	build(tensor, child(node, true), axis.dim);
}

int chunk_index_build(struct tensor *tensor, struct arena *arena)
{
	struct node root = { 0, 0, tensor->chunks.count }, last = root;
	struct chunk_index *index;

	if (is_leaf(root))
		return 0;
	while (!is_leaf(last))
		last = child(last, true);
	index = arena_alloc(arena, sizeof(*index));
	if (!index)
		return -ENOMEM;
	index->order = arena_alloc(arena, root.end * sizeof(*index->order));
	index->bounds = arena_alloc(arena, (last.number + 1) * 2 * (size_t)tensor->ndim *
						   sizeof(*index->bounds));
	if (!index->order || !index->bounds)
		return -ENOMEM;
	for (size_t i = 0; i < root.end; i++)
		index->order[i] = (uint32_t)i;
	tensor->chunk_index = index;
	build(tensor, root, 0);
	return 0;
}

struct search {
	const struct tensor *tensor;
	const int64_t *start, *size;
	int (*visit)(void *arg, struct chunk *chunk);
	void *arg;
};

static bool meets(const struct search *search, const int64_t *start, const int64_t *size)
{
	for (int d = 0; d < search->tensor->ndim; d++)
		if (MAX(start[d], search->start[d]) >=
		    MIN(start[d] + size[d], search->start[d] + search->size[d]))
			return false;
	return true;
}

static int find(const struct search *search, struct node node)
{
	const struct tensor *tensor = search->tensor;
	int rc = 0;

	if (is_leaf(node)) {
		for (size_t i = node.begin; i < node.end && !rc; i++) {
			struct chunk *chunk = chunk_at(tensor, i);

			if (meets(search, chunk->start, chunk->size))
				rc = search->visit(search->arg, chunk);
		}
		return rc;
	}
	for (int right = 0; right < 2 && !rc; right++) {
		const int64_t *bounds = bounds_of(tensor, child(node, right));

		if (meets(search, bounds, bounds + tensor->ndim))
			rc = find(search, child(node, right));
	}
	return rc;
}

int chunk_index_find(const struct tensor *tensor, const int64_t *start, const int64_t *size,
		     int (*visit)(void *arg, struct chunk *chunk), void *arg)
{
	struct search search = { tensor, start, size, visit, arg };

	return find(&search, (struct node){ 0, 0, tensor->chunks.count });
}

static int take_first(void *out, struct chunk *chunk)
{
	*(struct chunk **)out = chunk;
	return 1;
}

struct chunk *chunk_index_any(const struct tensor *tensor, const int64_t *start,
			      const int64_t *size)
{
	struct chunk *chunk = NULL;

	chunk_index_find(tensor, start, size, take_first, (void *)&chunk);
	return chunk;
}
