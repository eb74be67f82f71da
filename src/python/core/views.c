/* Recognises a strided view of a row-major array as a box of that array. */
#include "core.h"

bool dims_to_copy(struct copy *copy, const struct dims *shape, const struct dims *from,
		  const struct dims *to, uint64_t item_size)
{
	if (from->count != shape->count || to->count != shape->count || !item_size ||
	    item_size > UINT8_MAX) {
		PyErr_SetString(PyExc_ValueError, "the strides do not fit the shape");
		return false;
	}
	*copy = (struct copy){ .ndim = shape->count, .from_size = item_size, .to_size = item_size };
	for (int d = 0; d < shape->count; d++)
		copy->dims[d] = (struct copy_dim){ (uint64_t)shape->terms[d],
						   (uint64_t)from->terms[d] * item_size,
						   (uint64_t)to->terms[d] * item_size };
	return true;
}

/* One dimension of the array, in bytes, and the view's part of it. */
struct axis {
	uint64_t extent, stride;
	uint64_t start, size, to;
};

/* Takes the view's innermost dimension if it runs along the axis, or as much of it as does. */
static bool take_axis(struct copy *view, struct axis *axis)
{
	struct copy_dim *dim = &view->dims[MAX(view->ndim - 1, 0)];

	axis->start = view->from / axis->stride % axis->extent;
	axis->size = 1;
	if (axis->extent == 1 || !view->ndim || dim->from != axis->stride)
		return true;
	axis->to = dim->to;
	if (axis->start + dim->count <= axis->extent) {
		axis->size = dim->count;
		view->ndim--;
		return true;
	}
	if (axis->start || dim->count % axis->extent)
		return false;
	axis->size = axis->extent;
	*dim = (struct copy_dim){ dim->count / axis->size, dim->from * axis->size,
				  dim->to * axis->size };
	return true;
}

/* Items count as one more dimension, of bytes, so that the view may have another dtype. */
static PyObject *view_box(PyObject *Py_UNUSED(module), PyObject *args)
{
	int64_t start[CKPTFS_MAX_DIMS], size[CKPTFS_MAX_DIMS], strides[CKPTFS_MAX_DIMS];
	unsigned long long whole_item, offset, item, target_item;
	struct dims whole, shape, from, to;
	struct copy view;
	struct axis axis;

	if (!PyArg_ParseTuple(args, "O&KO&O&KKO&K", to_dims, &whole, &whole_item, to_dims, &shape,
			      to_dims, &from, &offset, &item, to_dims, &to, &target_item) ||
	    !dims_to_copy(&view, &shape, &from, &to, item))
		return NULL;
	if (view.ndim == CKPTFS_MAX_DIMS || !copy_bytes(&view) || !whole_item)
		return Py_NewRef(Py_None);
	view.from = offset * item;
	view.dims[view.ndim++] = (struct copy_dim){ item, 1, 1 };
	copy_simplify(&view, BY_SOURCE);
	axis = (struct axis){ .extent = whole_item, .stride = 1, .to = 1 };
	if (!take_axis(&view, &axis) || axis.size != whole_item || axis.to != 1)
		return Py_NewRef(Py_None);
	for (int d = whole.count - 1; d >= 0; d--) {
		axis = (struct axis){ .extent = (uint64_t)whole.terms[d],
				      .stride = axis.stride * axis.extent,
				      .to = whole_item };
		if (!axis.extent || !take_axis(&view, &axis))
			return Py_NewRef(Py_None);
		start[d] = (int64_t)axis.start;
		size[d] = (int64_t)axis.size;
		strides[d] = (int64_t)(axis.to * target_item / item);
	}
	if (view.ndim || view.from >= axis.stride * axis.extent)
		return Py_NewRef(Py_None);
	return Py_BuildValue("NNN", dims_to_tuple(whole.count, start),
			     dims_to_tuple(whole.count, size), dims_to_tuple(whole.count, strides));
}

PyMethodDef views_functions[] = {
	{ "view_box", view_box, METH_VARARGS, NULL },
	{ 0 },
};
