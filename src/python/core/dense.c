/*
 * The usual PyTorch tensor, whose memory is simply its elements in row-major order. A state may
 * have 100,000, so they are asked about here. Asking through Python ties us to no release of
 * PyTorch.
 */
#include "core.h"

#include "base/dtype.h"

static struct {
	PyObject *data_ptr, *dtype, *get_device, *is_conj, *is_contiguous, *is_cpu, *is_cuda,
		*is_neg, *layout, *nbytes, *shape, *storage_offset, *untyped_storage;
} words;

#define INTERN(word) (words.word = PyUnicode_InternFromString(#word))

bool dense_init(void)
{
	return INTERN(data_ptr) && INTERN(dtype) && INTERN(get_device) && INTERN(is_conj) &&
	       INTERN(is_contiguous) && INTERN(is_cpu) && INTERN(is_cuda) && INTERN(is_neg) &&
	       INTERN(layout) && INTERN(nbytes) && INTERN(shape) && INTERN(storage_offset) &&
	       INTERN(untyped_storage);
}

/* These two do nothing once there is an exception, and give -1 with one. */
static int64_t attribute(PyObject *object, PyObject *word)
{
	AUTO_DECREF PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttr(object, word);

	return value ? PyLong_AsLongLong(value) : -1;
}

static int64_t call(PyObject *object, PyObject *word)
{
	AUTO_DECREF PyObject *value =
		PyErr_Occurred() ? NULL : PyObject_CallMethodObjArgs(object, word, NULL);

	return value ? PyLong_AsLongLong(value) : -1;
}

/* 0 with an exception, for a dtype that the library lacks, and for F4, which PyTorch pairs. */
static enum ckptfs_dtype dtype_of(PyObject *tensor)
{
	static enum ckptfs_dtype code;
	static PyObject *last;
	AUTO_DECREF PyObject *dtype = PyObject_GetAttr(tensor, words.dtype);

	if (dtype != last) {
		AUTO_DECREF PyObject *text = dtype ? PyObject_Str(dtype) : NULL;
		const char *name = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;

		code = name ? ckptfs_dtype_parse(name) : 0;
		Py_DecRef(last);
		last = name ? TAKE(dtype) : NULL;
	}
	return code == CKPTFS_F4 ? 0 : code;
}

static bool is_strided(PyObject *tensor)
{
	static PyObject *strided;
	AUTO_DECREF PyObject *layout =
		PyErr_Occurred() ? NULL : PyObject_GetAttr(tensor, words.layout);

	if (layout && !strided) {
		AUTO_DECREF PyObject *torch = PyImport_ImportModule("torch");

		strided = torch ? PyObject_GetAttrString(torch, "strided") : NULL;
	}
	return layout && layout == strided;
}

bool shape_of(PyObject *tensor, struct dims *dims)
{
	AUTO_DECREF PyObject *shape = PyObject_GetAttr(tensor, words.shape);

	return shape && PyTuple_Size(shape) <= CKPTFS_MAX_DIMS && to_dims(shape, dims);
}

PyObject *dense_hold(PyObject *tensor, struct dense *out)
{
	AUTO_DECREF PyObject *storage = NULL;
	int64_t offset, size;

	out->dtype = dtype_of(tensor);
	out->device = attribute(tensor, words.is_cuda) ? (int)call(tensor, words.get_device) : -1;
	if (!out->dtype || (out->device < 0 && attribute(tensor, words.is_cpu) != 1) ||
	    !is_strided(tensor) || call(tensor, words.is_contiguous) != 1 ||
	    call(tensor, words.is_neg) || call(tensor, words.is_conj))
		return NULL;
	storage = PyObject_CallMethodObjArgs(tensor, words.untyped_storage, NULL);
	offset = call(tensor, words.storage_offset) * dtypes[out->dtype].cell_size;
	size = call(storage, words.nbytes);
	out->address = (uint64_t)(call(storage, words.data_ptr) + offset);
	out->capacity = (uint64_t)MAX(size - offset, 0);
	return PyErr_Occurred() ? NULL : TAKE(storage);
}

static PyObject *dense_source(PyObject *Py_UNUSED(module), PyObject *tensor)
{
	struct dense dense;
	AUTO_DECREF PyObject *storage = dense_hold(tensor, &dense);
	int64_t nbytes = storage ? attribute(tensor, words.nbytes) : 0;
	struct dims shape;

	if (nbytes > 0 && (uint64_t)nbytes <= dense.capacity && shape_of(tensor, &shape))
		return Py_BuildValue("iNOKi", dense.dtype, dims_to_tuple(shape.count, shape.terms),
				     storage, (unsigned long long)dense.address, dense.device);
	return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *is_like(PyObject *Py_UNUSED(module), PyObject *args)
{
	struct ckptfs_tensor_info info;
	struct ckptfs *ckpt;
	struct dims shape;
	Py_ssize_t index;
	PyObject *tensor;
	bool alike;

	if (!PyArg_ParseTuple(args, "O&nO", to_checkpoint, &ckpt, &index, &tensor))
		return NULL;
	alike = ckptfs_tensor_info(ckpt, (size_t)index, &info) == 0 &&
		dtype_of(tensor) == info.dtype && shape_of(tensor, &shape) &&
		shape.count == info.ndim;
	for (int d = 0; alike && d < info.ndim; d++)
		alike = shape.terms[d] == info.shape[d];
	return PyErr_Occurred() ? NULL : PyBool_FromLong(alike);
}

PyMethodDef dense_functions[] = {
	{ "dense_source", dense_source, METH_O, NULL },
	{ "is_like", is_like, METH_VARARGS, NULL },
	{ 0 },
};
