#include "plan/request.h"

#include "plan/copy.h"

#define refuse(format, ...) \
	tensor_error(err, EINVAL, catalog->path, request->tensor, format, ##__VA_ARGS__)

void request_shape(const struct request *request, struct request_shape *shape)
{
	const struct tensor *tensor = request->tensor;
	int ndim = tensor->ndim;

	box_set(&shape->box, ndim, request->start, request->size ? request->size : tensor->shape);
	shape->dtype = request->dtype ? request->dtype : tensor->dtype;
	shape->cell_size = dtype_bytes(shape->dtype, dtypes[tensor->stored].cell_values);
	if (request->strides) {
		memcpy(shape->strides, request->strides, (size_t)ndim * sizeof(*shape->strides));
	} else if (ndim) {
		dense_strides(shape->dtype, ndim, shape->box.size, shape->strides);
		shape->strides[ndim - 1] = (int64_t)shape->cell_size;
	}
}

static int check_box(const struct catalog *catalog, const struct request *request,
		     struct ckptfs_error *err)
{
	const struct tensor *tensor = request->tensor;
	int last = tensor->ndim - 1, group = dtypes[tensor->stored].cell_values;

	if (!tensor->ndim || (!request->start && !request->size))
		return 0;
	if (!request->start || !request->size)
		return refuse("a box needs both a start and a size");
	for (int d = 0; d <= last; d++)
		if (!box_fits(1, &request->start[d], &request->size[d], &tensor->shape[d]))
			return refuse("%" PRId64 " elements from %" PRId64
				      " lie outside dimension %d, of size %" PRId64,
				      request->size[d], request->start[d], d, tensor->shape[d]);
	if (group > 1 && box_volume(tensor->ndim, request->size) &&
	    box_volume(tensor->ndim, request->size) != box_volume(tensor->ndim, tensor->shape) &&
	    (tensor_is_ragged(tensor) || request->start[last] % group ||
	     request->size[last] % group))
		return refuse("the box splits a byte of %s values", dtypes[tensor->stored].name);
	return 0;
}

/* Each stride must clear all that the smaller ones reach, as in any view of a dense array. */
static bool strides_overlap(const struct request_shape *shape)
{
	const struct box *box = &shape->box;
	struct copy_dim dim;
	struct copy copy = { .ndim = box->ndim };
	uint64_t reach = shape->cell_size;

	for (int d = 0; d < box->ndim; d++) {
		copy.dims[d].count =
			(uint64_t)cells_along(shape->dtype, box->ndim, d, box->size[d]);
		copy.dims[d].from = copy.dims[d].to = (uint64_t)shape->strides[d];
	}
	copy_simplify(&copy, BY_DESTINATION);
	while (copy.ndim) {
		dim = copy.dims[--copy.ndim];
		if (dim.to < reach)
			return true;
		reach += (dim.count - 1) * dim.to;
	}
	return false;
}

int request_check(const struct catalog *catalog, const struct request *request,
		  struct request_size *size, struct ckptfs_error *err)
{
	const struct tensor *tensor = request->tensor;
	struct request_shape shape;
	uint64_t bytes, reach;

	if (request->dtype && !ckptfs_dtype_name(request->dtype))
		return refuse("unknown dtype %d", (int)request->dtype);
	if (request->dtype && !convert_supported(tensor->dtype, request->dtype))
		return refuse("cannot cast %s to %s", dtypes[tensor->dtype].name,
			      dtypes[request->dtype].name);
	TRY(check_box(catalog, request, err));
	request_shape(request, &shape);
	reach = bytes = dtype_bytes(shape.dtype, box_volume(shape.box.ndim, shape.box.size));
	if (request->length) {
		if (request->strides || request->skip > bytes ||
		    request->length > bytes - request->skip)
			return refuse("%" PRIu64 " bytes from %" PRIu64 " lie outside its %" PRIu64,
				      request->length, request->skip, bytes);
		reach = bytes = request->length;
	}
	if (request->strides && bytes) {
		if (tensor_is_ragged(tensor) || shape.cell_size != dtypes[shape.dtype].cell_size)
			return refuse("its rows are not whole bytes, so it takes no strides");
		if (strides_reach(shape.dtype, shape.box.ndim, shape.box.size, shape.strides,
				  &reach))
			return refuse("the destination's strides are negative or too large");
		if (strides_overlap(&shape))
			return refuse("the destination's strides make its elements overlap");
	}
	if (size)
		*size = (struct request_size){ bytes, reach };
	return 0;
}

int request_check_user(const struct catalog *catalog, const struct request *request,
		       struct request_size *size, struct ckptfs_error *err)
{
	enum ckptfs_dtype own = request->tensor->dtype;

	if (ckptfs_dtype_name(request->dtype) && request->dtype != own && !dtype_is_castable(own))
		return refuse("cannot cast %s to %s", dtypes[own].name,
			      dtypes[request->dtype].name);
	return request_check(catalog, request, size, err);
}
