#include "format/torch/dtensor.h"

#include "base/box.h"

#define MAX_MESH_SIZE INT32_MAX

/* One dimension of the mesh. */
struct axis {
	int64_t size, coordinate;
	int64_t dim;	      /* the tensor's dimension that it cuts, or -1 */
	int64_t split_factor; /* 0 unless it is a _StridedShard */
};

bool torch_is_dtensor(const struct pickle *pickle, pickle_ref ref)
{
	const char *name = torch_subclass(pickle, ref), *dot = strrchr(name, '.');

	return dot && !strcmp(dot, ".DTensor") && strstr(name, "torch.distributed.") == name;
}

/* Of a number or a tuple of them; 0 if it is neither. */
static int64_t product(const struct pickle *pickle, pickle_ref ref)
{
	struct pickle_items factors = pickle_items(pickle, ref);
	int64_t total = 1, factor;

	if (pickle_type(pickle, ref) != PICKLE_TUPLE)
		factors = (struct pickle_items){ &ref, 1 };
	for (size_t i = 0; i < factors.count; i++)
		if (i == CKPTFS_MAX_DIMS || !pickle_int(pickle, factors.at[i], &factor) ||
		    __builtin_mul_overflow(total, factor, &total))
			return 0;
	return total;
}

/* A mesh has held a tensor of ranks, then a layout with a shape, then a layout for each axis. */
static int64_t axis_size(const struct pickle *pickle, pickle_ref mesh, size_t index)
{
	pickle_ref layout = pickle_field(pickle, mesh, "_layout");
	pickle_ref axes = pickle_field(pickle, layout, "axes");
	struct torch_tensor ranks;

	if (axes)
		return product(pickle,
			       pickle_field(pickle, pickle_item(pickle, axes, index), "shape"));
	if (layout)
		return product(pickle,
			       pickle_item(pickle, pickle_field(pickle, layout, "shape"), index));
	if (torch_tensor_decode(pickle, pickle_field(pickle, mesh, "mesh"), &ranks, NULL) < 0)
		return 0;
	return index < (size_t)ranks.ndim ? ranks.shape[index] : 0;
}

static int take_axis(const struct pickle *pickle, pickle_ref spec, size_t index, int ndim,
		     struct axis *axis, struct ckptfs_error *err)
{
	pickle_ref mesh = pickle_field(pickle, spec, "mesh");
	pickle_ref coordinates = pickle_field(pickle, mesh, "_coordinate_on_dim");
	pickle_ref placement = pickle_item(pickle, pickle_field(pickle, spec, "placements"), index);
	const char *class = pickle_short_class(pickle, placement);
	bool is_strided = !strcmp(class, "_StridedShard");

	*axis = (struct axis){ .size = axis_size(pickle, mesh, index), .dim = -1 };
	if (!pickle_int(pickle, pickle_item(pickle, coordinates, index), &axis->coordinate) ||
	    axis->coordinate < 0 || axis->coordinate >= axis->size || axis->size > MAX_MESH_SIZE)
		return error_set(err, ENOTSUP, "its rank's place in the mesh is unknown");
	if (!strcmp(class, "Replicate"))
		return 0;
	if (!is_strided && strcmp(class, "Shard") != 0)
		return error_set(err, ENOTSUP, "the placement '%s' is not supported", class);
	if (!pickle_int(pickle, pickle_field(pickle, placement, "dim"), &axis->dim) ||
	    axis->dim < -ndim || axis->dim >= ndim)
		return error_set(err, EBADMSG, "it is sharded on a dimension that it lacks");
	axis->dim += axis->dim < 0 ? ndim : 0;
	if (is_strided)
		axis->split_factor =
			product(pickle, pickle_field(pickle, placement, "split_factor")) ?: -1;
	return 0;
}

/* Whether axes that cut one dimension do so in the mesh's order, which is all that is handled. */
static bool has_usual_order(const struct pickle *pickle, pickle_ref spec)
{
	struct pickle_items orders =
		pickle_items(pickle, pickle_field(pickle, spec, "shard_order"));

	for (size_t i = 0; i < MIN(orders.count, CKPTFS_MAX_DIMS); i++) {
		pickle_ref args = pickle_part(pickle, orders.at[i], PICKLE_ARGS);
		struct pickle_items axes = pickle_items(pickle, pickle_item(pickle, args, 1));

		for (size_t a = 1; a < MIN(axes.count, CKPTFS_MAX_DIMS); a++)
			if (product(pickle, axes.at[a - 1]) > product(pickle, axes.at[a]))
				return false;
	}
	return true;
}

static void cut(struct dtensor *part, const struct axis *axis)
{
	int64_t start;

	ckptfs_shard(part->size[axis->dim], axis->coordinate, axis->size, &start,
		     &part->size[axis->dim]);
	part->start[axis->dim] += start;
}

/*
 * FSDP2 over tensor parallelism marks its own axis as strided, which means that it cuts what the
 * later axes leave. Any other stride would give the rank several boxes.
 */
static int cut_all(struct dtensor *part, const struct axis *axes, size_t count,
		   struct ckptfs_error *err)
{
	for (size_t i = 0; i < count; i++)
		if (axes[i].dim >= 0 && !axes[i].split_factor)
			cut(part, &axes[i]);
	for (size_t i = count; i--;) {
		int64_t later = 1;
		bool usual = true;

		if (!axes[i].split_factor)
			continue;
		for (size_t other = 0; other < count; other++) {
			if (axes[other].dim != axes[i].dim)
				continue;
			if (other > i)
				later = MIN(later, MAX_MESH_SIZE) * axes[other].size;
			usual = usual && (other >= i || axes[other].split_factor);
		}
		if (!usual || later != axes[i].split_factor)
			return error_set(err, ENOTSUP, "its strided sharding is not supported");
		cut(part, &axes[i]);
	}
	return 0;
}

int dtensor_decode(const struct pickle *pickle, pickle_ref ref, struct dtensor *dtensor,
		   struct torch_tensor *local, struct ckptfs_error *err)
{
	pickle_ref args = pickle_part(pickle, ref, PICKLE_ARGS),
		   state = pickle_item(pickle, args, 3);
	pickle_ref spec = pickle_field(pickle, state, "_spec");
	size_t count = pickle_items(pickle, pickle_field(pickle, spec, "placements")).count;
	struct axis axes[CKPTFS_MAX_DIMS];
	int ndim;

	TRY(torch_tensor_decode(pickle, pickle_field(pickle, state, "_local_tensor"), local, err));
	TRY(ndim = torch_terms_decode(pickle, pickle_item(pickle, pickle_item(pickle, args, 2), 2),
				      local->dtype, dtensor->shape, err));
	if (!count || count > COUNT_OF(axes) || !has_usual_order(pickle, spec) ||
	    dtypes[local->dtype].cell_values > 1)
		return error_set(err, ENOTSUP, "its sharding is not supported");
	for (size_t i = 0; i < count; i++)
		TRY(take_axis(pickle, spec, i, ndim, &axes[i], err));
	for (int d = 0; d < ndim; d++) {
		dtensor->start[d] = 0;
		dtensor->size[d] = dtensor->shape[d];
	}
	TRY(cut_all(dtensor, axes, count, err));
	if (!box_volume(ndim, dtensor->size) && !box_volume(local->ndim, local->shape))
		local->ndim = ndim; /* an empty part may have any empty shape */
	else if (local->ndim != ndim ||
		 memcmp(local->shape, dtensor->size, (size_t)ndim * sizeof(int64_t)) != 0)
		return error_set(err, EBADMSG, "its local shape disagrees with its placements");
	return 0;
}
