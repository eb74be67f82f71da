/*
 * A copy-on-write mapping of a tensor's file in a mount. Python's own mmap would hold a descriptor
 * for each, and models have more tensors than a process may have descriptors.
 */
#include "core.h"

#include <sys/mman.h>

struct mapping {
	PyObject base;
	void *data;
	size_t size;
};

static PyObject *mapping_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
	AUTO_DECREF PyObject *self = PyType_GenericAlloc(type, 0);
	struct mapping *mapping = (struct mapping *)self;
	struct ckptfs_tensor_info info;
	struct ckptfs_error err;
	struct ckptfs *ckpt;
	AUTO_CLOSE int fd = -1;
	Py_ssize_t tensor;
	void *data;

	if (!self || !PyArg_ParseTuple(args, "O&n", to_checkpoint, &ckpt, &tensor))
		return NULL;
	if (WITHOUT_GIL(ckptfs_tensor_open(ckpt, (size_t)tensor, &fd, &err)) < 0)
		return raise_error(&err);
	ckptfs_tensor_info(ckpt, (size_t)tensor, &info);
	data = mmap(NULL, info.nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
	if (data == MAP_FAILED)
		return PyErr_SetFromErrnoWithFilename(PyExc_OSError, info.name);
	mapping->data = data;
	mapping->size = info.nbytes;
	return TAKE(self);
}

static int mapping_get_buffer(PyObject *self, Py_buffer *view, int flags)
{
	struct mapping *mapping = (struct mapping *)self;

	return PyBuffer_FillInfo(view, self, mapping->data, (Py_ssize_t)mapping->size, 0, flags);
}

static void mapping_free(PyObject *self)
{
	struct mapping *mapping = (struct mapping *)self;
	PyTypeObject *type = Py_TYPE(self);

	if (mapping->data)
		munmap(mapping->data, mapping->size);
	PyObject_Free(self);
	Py_DecRef((PyObject *)type);
}

PyType_Spec mapping_spec = {
	.name = "ckptfs._core.Mapping",
	.basicsize = sizeof(struct mapping),
	.flags = Py_TPFLAGS_DEFAULT,
	.slots = (PyType_Slot[]){ { Py_tp_new, mapping_new },
				  { Py_bf_getbuffer, mapping_get_buffer },
				  { Py_tp_dealloc, mapping_free },
				  { 0 } },
};
