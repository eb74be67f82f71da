#include "plan/plan.h"

#include "catalog/chunk_index.h"

/* A box of a request that lands at one address. A byte range takes several. */
struct part {
	const struct request *request;
	size_t index;
	struct request_shape shape;
	struct box box;
	uint64_t address;
	uint8_t skip, length;	   /* as in struct copy */
	uint64_t flat_first, flat; /* of a ragged tensor: the cells wanted, as it has no boxes */
	uint64_t covered;	   /* values found in chunks so far */
	void *out;
};

static int for_each_part(struct part *part, int (*visit)(struct part *part))
{
	const struct request *request = part->request;
	const struct box *whole = &part->shape.box;
	uint64_t group = dtypes[request->tensor->stored].cell_values, cell_size, at, end;

	request_shape(request, &part->shape);
	cell_size = part->shape.cell_size;
	at = request->length ? request->skip : 0;
	end = at + (request->length ? request->length :
				      box_volume(whole->ndim, whole->size) / group * cell_size);
	for (part->address = request->address; at < end;) {
		bool is_cut = at % cell_size || end - at < cell_size;
		uint64_t cells = is_cut ? 1 : (end - at) / cell_size, bytes;

		part->skip = (uint8_t)(at % cell_size);
		part->length = is_cut ? (uint8_t)MIN(cell_size - part->skip, end - at) : 0;
		part->flat = tensor_is_ragged(request->tensor) ? cells : 0;
		part->flat_first = at / cell_size;
		if (part->flat)
			part->box = *whole;
		else
			cells = box_part(whole, at / cell_size * group, cells * group, &part->box) /
				group;
		TRY(visit(part));
		bytes = is_cut ? part->length : cells * cell_size;
		part->address += bytes;
		at += bytes;
	}
	return 0;
}

static int note_unlocated(void *arg, struct chunk *chunk)
{
	const struct part *part = arg;
	struct chunk_ref *ref;

	if (chunk->layout)
		return 0;
	ref = ARRAY_PUSH((struct chunk_refs *)part->out);
	if (!ref)
		return -ENOMEM;
	*ref = (struct chunk_ref){ part->request->tensor, chunk, part->index };
	return 0;
}

static int list_part(struct part *part)
{
	return chunk_index_find(part->request->tensor, part->box.start, part->box.size,
				note_unlocated, part);
}

int plan_list_unlocated(const struct request *requests, size_t count, struct chunk_refs *out,
			struct ckptfs_error *err)
{
	struct part part = { .out = out };

	for (; part.index < count; part.index++) {
		part.request = &requests[part.index];
		if (for_each_part(&part, list_part))
			return error_no_memory(err);
	}
	return 0;
}

/* Describes the overlap of a part and a chunk, and returns its volume. */
static uint64_t describe_overlap(const struct part *part, const struct chunk *chunk,
				 const struct layout *layout, struct copy *copy)
{
	const struct tensor *tensor = part->request->tensor;
	const struct box *box = &part->box;
	uint64_t volume = 1;

	memset(copy, 0, copy_struct_size(0)); /* the padding too: pieces are compared as bytes */
	copy->from = layout->offset;
	copy->to = part->address;
	copy->how = (struct conversion){ (uint8_t)tensor->stored, (uint8_t)tensor->dtype,
					 (uint8_t)part->shape.dtype, (uint8_t)layout->fixups };
	copy->from_size = dtypes[tensor->stored].cell_size;
	copy->to_size = (uint8_t)part->shape.cell_size;
	copy->skip = part->skip;
	copy->length = part->length;
	if (part->flat) {
		copy->from += part->flat_first * copy->from_size;
		copy->dims[copy->ndim++] =
			(struct copy_dim){ part->flat, copy->from_size, copy->to_size };
		return box_volume(tensor->ndim, tensor->shape);
	}
	for (int d = 0; d < box->ndim; d++) {
		int64_t group = d == box->ndim - 1 ? dtypes[tensor->stored].cell_values : 1;
		int64_t low = MAX(box->start[d], chunk->start[d]);
		int64_t high = MIN(box->start[d] + box->size[d], chunk->start[d] + chunk->size[d]);
		struct copy_dim dim = { (uint64_t)((high - low) / group),
					(uint64_t)layout->strides[d],
					(uint64_t)part->shape.strides[d] };

		copy->from += (uint64_t)((low - chunk->start[d]) / group) * dim.from;
		copy->to += (uint64_t)((low - box->start[d]) / group) * dim.to;
		copy->dims[copy->ndim++] = dim;
		volume *= (uint64_t)(high - low);
	}
	return volume;
}

static int add_piece(void *arg, struct chunk *chunk)
{
	const struct layout *layout = chunk->layout;
	struct part *part = arg;
	struct plan *plan = part->out;
	struct piece *piece = ARRAY_PUSH(&plan->pieces);
	struct copy copy;

	if (!piece)
		return -ENOMEM;
	part->covered += describe_overlap(part, chunk, layout, &copy);
	copy_simplify(&copy, BY_SOURCE);
	*piece = (struct piece){ .store = layout->store,
				 .first = copy.from,
				 .last = copy.from + copy_source_span(&copy),
				 .copy_size = copy_struct_size(copy.ndim),
				 .request = part->index };
	piece->copy = arena_copy(&plan->arena, &copy, piece->copy_size);
	return piece->copy ? 0 : -ENOMEM;
}

/* A tensor's chunks are disjoint, so their overlaps' volumes add up to that of the union. */
static int plan_part(struct part *part)
{
	part->covered = 0;
	TRY(chunk_index_find(part->request->tensor, part->box.start, part->box.size, add_piece,
			     part));
	return part->covered == box_volume(part->box.ndim, part->box.size) ? 0 : -EBADMSG;
}

static int report_hole(const struct catalog *catalog, const struct part *part,
		       struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf box = { 0 };

	box_format(&box, part->box.ndim, part->box.start, part->box.size);
	TRY(buf_check(&box, err));
	return tensor_error(err, EBADMSG, catalog->path, part->request->tensor,
			    "its chunks leave a hole: none holds %" PRIu64 " of the elements in %s",
			    box_volume(part->box.ndim, part->box.size) - part->covered, box.data);
}

static int compare_pieces(const void *left, const void *right, void *arg)
{
	const struct request *requests = arg;
	const struct piece *a = left, *b = right;

	/* By key first, so that processes which load together move through the files together. */
	if (a->store != b->store)
		return a->store->key != b->store->key ? COMPARE(a->store->key, b->store->key) :
							COMPARE(a->store, b->store);
	if (a->first != b->first)
		return COMPARE(a->first, b->first);
	if (requests[a->request].gpu != requests[b->request].gpu)
		return COMPARE((uintptr_t)requests[a->request].gpu,
			       (uintptr_t)requests[b->request].gpu);
	if (a->copy_size != b->copy_size)
		return COMPARE(a->copy_size, b->copy_size);
	return memcmp(a->copy, b->copy, a->copy_size);
}

static void sort_and_drop_repeats(struct plan *plan)
{
	struct piece *pieces = plan->pieces.items;
	void *requests = (void *)plan->requests;
	size_t kept = 0;

	qsort_r(pieces, plan->pieces.count, sizeof(*pieces), compare_pieces, requests);
	for (size_t i = 0; i < plan->pieces.count; i++) {
		struct copy copy;

		if (kept && !compare_pieces(&pieces[kept - 1], &pieces[i], requests))
			continue;
		memcpy(&copy, pieces[i].copy, pieces[i].copy_size);
		plan->bytes += copy_bytes(&copy);
		pieces[kept++] = pieces[i];
	}
	plan->pieces.count = kept;
}

int plan_build(struct plan *plan, const struct catalog *catalog, const struct request *requests,
	       size_t count, struct ckptfs_error *err)
{
	struct part part = { .out = plan };

	*plan = (struct plan){ .requests = requests };
	for (; part.index < count; part.index++) {
		int rc;

		part.request = &requests[part.index];
		rc = for_each_part(&part, plan_part);
		if (rc == -EBADMSG)
			return error_in_request(err, report_hole(catalog, &part, err), part.index);
		if (rc < 0)
			return error_no_memory(err);
	}
	if (plan->pieces.count)
		sort_and_drop_repeats(plan);
	return 0;
}

void plan_free(struct plan *plan)
{
	free(plan->pieces.items);
	arena_free(&plan->arena);
}

uint64_t plan_stretch(const struct plan *plan)
{
	const struct store *store = NULL;
	uint64_t bytes = 0, stretches = 0, end = 0;

	for (size_t i = 0; i < plan->pieces.count; i++) {
		const struct piece *piece = &plan->pieces.items[i];

		if (piece->store != store || piece->first > end + BLOCK_SIZE_BYTES) {
			store = piece->store;
			end = piece->first;
			stretches++;
		}
		bytes += piece->last - MIN(end, piece->last);
		end = MAX(end, piece->last);
	}
	return stretches ? bytes / stretches : 0;
}

bool plan_next_unit(const struct plan *plan, struct unit *unit)
{
	const struct piece *pieces = plan->pieces.items;
	uint64_t block = unit->block + 1;

	while (unit->first_piece < unit->end_piece &&
	       pieces[unit->first_piece].last < block * BLOCK_SIZE_BYTES)
		unit->first_piece++;
	if (unit->first_piece == plan->pieces.count)
		return false;
	if (unit->first_piece == unit->end_piece) {
		unit->store = pieces[unit->first_piece].store;
		block = pieces[unit->first_piece].first / BLOCK_SIZE_BYTES;
	}
	unit->block = block;
	while (unit->end_piece < plan->pieces.count &&
	       pieces[unit->end_piece].store == unit->store &&
	       pieces[unit->end_piece].first < (block + 1) * BLOCK_SIZE_BYTES)
		unit->end_piece++;
	return true;
}

struct unit_visit {
	int (*visit)(void *arg, const struct request *request, struct copy *copy);
	void *arg;
	const struct request *request;
	uint64_t base;
};

static int visit_clipped(void *arg, const struct copy *clipped)
{
	const struct unit_visit *state = arg;
	struct copy copy;

	copy_assign(&copy, clipped);
	copy.from -= state->base;
	copy_simplify(&copy, BY_SOURCE);
	return state->visit(state->arg, state->request, &copy);
}

int unit_copies(const struct plan *plan, const struct unit *unit, uint64_t base, uint64_t size,
		int (*visit)(void *arg, const struct request *request, struct copy *copy),
		void *arg)
{
	struct unit_visit state = { visit, arg, NULL, base };

	for (size_t i = unit->first_piece; i < unit->end_piece; i++) {
		const struct piece *piece = &plan->pieces.items[i];
		struct copy copy;

		if (piece->last < base || piece->first >= base + size)
			continue;
		memcpy(&copy, piece->copy, piece->copy_size);
		state.request = &plan->requests[piece->request];
		TRY(copy_clip(&copy, base, base + size, visit_clipped, &state));
	}
	return 0;
}
