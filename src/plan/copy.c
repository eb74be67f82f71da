#include "plan/copy.h"

#include "base/box.h"

static bool comes_before(struct copy_dim a, struct copy_dim b, enum copy_order order)
{
	return order == BY_SOURCE && a.from != b.from ? a.from > b.from : a.to > b.to;
}

void copy_simplify(struct copy *copy, enum copy_order order)
{
	struct copy_dim *dims = copy->dims;
	int sorted = 0;

	for (int d = 0; d < copy->ndim; d++) {
		struct copy_dim dim = dims[d];
		int at = sorted;

		if (dim.count == 1)
			continue;
		for (; at > 0 && comes_before(dim, dims[at - 1], order); at--)
			dims[at] = dims[at - 1];
		dims[at] = dim;
		sorted++;
	}
	copy->ndim = 0;
	for (int d = 0; d < sorted; d++) {
		struct copy_dim dim = dims[d];

		if (copy->ndim && dims[copy->ndim - 1].from == dim.from * dim.count &&
		    dims[copy->ndim - 1].to == dim.to * dim.count)
			dim.count *= dims[--copy->ndim].count;
		dims[copy->ndim++] = dim;
	}
}

uint64_t copy_bytes(const struct copy *copy)
{
	uint64_t bytes = copy->length ? copy->length : copy->to_size;

	for (int d = 0; d < copy->ndim; d++)
		bytes *= copy->dims[d].count;
	return bytes;
}

uint64_t copy_source_span(const struct copy *copy)
{
	uint64_t span = 0;

	for (int d = 0; d < copy->ndim; d++)
		span += (copy->dims[d].count - 1) * copy->dims[d].from;
	return span;
}

bool copy_has_rows(const struct copy *copy)
{
	return !copy->ndim || (copy->dims[copy->ndim - 1].from == copy->from_size &&
			       copy->dims[copy->ndim - 1].to == copy->to_size);
}

bool copy_has_aligned_source(const struct copy *copy)
{
	uint64_t places = copy->from | copy->from_size;

	for (int d = 0; d < copy->ndim; d++)
		places |= copy->dims[d].from;
	return (places & (copy->from_size - 1U)) == 0;
}

struct copy_dim copy_take_dim(struct copy *copy, int d)
{
	struct copy_dim dim = { .count = 1 };

	if (d >= 0) {
		dim = copy->dims[d];
		memmove(&copy->dims[d], &copy->dims[d + 1],
			(size_t)(--copy->ndim - d) * sizeof(dim));
	}
	return dim;
}

uint64_t copy_take_row(struct copy *copy)
{
	return copy_take_dim(copy, copy_has_rows(copy) ? copy->ndim - 1 : -1).count;
}

static void narrow(struct copy *copy, int d, uint64_t first, uint64_t count)
{
	copy->from += first * copy->dims[d].from;
	copy->to += first * copy->dims[d].to;
	copy->dims[d].count = count;
}

/* How many of the `dim.count` positions from `first` lie below `bound`. */
static uint64_t count_below(uint64_t first, struct copy_dim dim, uint64_t bound)
{
	return first >= bound ? 0 : MIN(div_up(bound - first, dim.from), dim.count);
}

/* The dimensions before `d` have one position each, unless the copy lies wholly inside. */
static int clip(const struct copy *copy, int d, uint64_t begin, uint64_t end, copy_fn visit,
		void *arg)
{
	uint64_t span = copy_source_span(copy), inner, first_whole, end_whole, end_touched;
	struct copy_dim dim;

	if (copy->from + span < begin || copy->from >= end)
		return 0;
	if (copy->from >= begin && copy->from + span < end)
		return visit(arg, copy);
	dim = copy->dims[d];
	inner = span - (dim.count - 1) * dim.from;
	first_whole = count_below(copy->from, dim, begin);
	end_whole = count_below(copy->from + inner, dim, end);
	end_touched = count_below(copy->from, dim, end);
	for (uint64_t i = count_below(copy->from + inner, dim, begin); i < end_touched;) {
		uint64_t count = i >= first_whole && i < end_whole ? end_whole - i : 1;
		struct copy part;

		copy_assign(&part, copy);
		narrow(&part, d, i, count);
		TRY(clip(&part, d + 1, begin, end, visit, arg));
		i += count;
	}
	return 0;
}

int copy_clip(const struct copy *copy, uint64_t begin, uint64_t end, copy_fn visit, void *arg)
{
	return clip(copy, 0, begin, end, visit, arg);
}

int copy_split(const struct copy *copy, uint64_t limit, copy_fn visit, void *arg)
{
	struct box whole = { .ndim = copy->ndim }, box;

	for (int d = 0; d < copy->ndim; d++)
		whole.size[d] = (int64_t)copy->dims[d].count;
	for (uint64_t done = 0, cells = box_volume(whole.ndim, whole.size); done < cells;) {
		struct copy part;

		done += box_part(&whole, done, limit / copy->to_size, &box);
		copy_assign(&part, copy);
		for (int d = 0; d < copy->ndim; d++)
			narrow(&part, d, (uint64_t)box.start[d], (uint64_t)box.size[d]);
		TRY(visit(arg, &part));
	}
	return 0;
}

void copy_mark_pages(const struct copy *copy, struct pages *pages)
{
	struct copy_walk walk = { .from = copy->from };
	uint64_t run = copy->from_size;
	struct copy runs;

	/* Gaps smaller than a page cannot be skipped, so they are part of a run. */
	copy_assign(&runs, copy);
	while (runs.ndim && runs.dims[runs.ndim - 1].from < run + IO_ALIGN) {
		struct copy_dim dim = runs.dims[--runs.ndim];

		run += (dim.count - 1) * dim.from;
	}
	do
		pages_add(pages, walk.from, walk.from + run);
	while (copy_step(&runs, &walk));
}
