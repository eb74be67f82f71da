/*
 * A torch function mode: PyTorch hands it every call that its thread makes, even `tensor.shape`.
 * Most calls touch no values, and go on from here without running any Python.
 */
#include "core.h"

struct mode {
	PyObject base;
	PyObject *blind;    /* a set of the functions that touch no values, given basic arguments */
	PyObject *fallback; /* gets the function, arguments and keywords of every other call */
};

/* Whether it holds no tensor and, as an index, makes a view. */
static bool is_basic(PyObject *object, int depth)
{
	static const char *const bounds[] = { "start", "stop", "step" };

	if (PyLong_CheckExact(object) || object == Py_None || object == Py_Ellipsis)
		return true;
	for (size_t i = 0; PySlice_Check(object); i++) {
		AUTO_DECREF PyObject *bound = PyObject_GetAttrString(object, bounds[i]);

		if (!bound || (bound != Py_None && !PyLong_CheckExact(bound)))
			return false;
		if (i + 1 == COUNT_OF(bounds))
			return true;
	}
	if (depth || !PyTuple_Check(object))
		return false;
	for (Py_ssize_t i = 0; i < PyTuple_Size(object); i++)
		if (!is_basic(PyTuple_GetItem(object, i), 1))
			return false;
	return true;
}

static bool rest_is_basic(PyObject *args, PyObject *keywords)
{
	Py_ssize_t at = 0;
	PyObject *value;

	for (Py_ssize_t i = 1; i < PyTuple_Size(args); i++)
		if (!is_basic(PyTuple_GetItem(args, i), 0))
			return false;
	while (keywords && PyDict_Next(keywords, &at, NULL, &value))
		if (!is_basic(value, 0))
			return false;
	return true;
}

/* The arguments are the function, the types that override it, its arguments, and its keywords. */
static PyObject *torch_function(PyObject *self, PyObject *const *given, Py_ssize_t count)
{
	const struct mode *mode = (struct mode *)self;
	AUTO_DECREF PyObject *args = count > 2 ? PySequence_Tuple(given[2]) : PyTuple_New(0);
	PyObject *keywords = count > 3 && PyDict_Check(given[3]) ? given[3] : NULL;
	int blind;

	if (!count)
		return PyErr_Format(PyExc_TypeError, "no function was given");
	if (!args || (blind = PySet_Contains(mode->blind, given[0])) < 0)
		return NULL;
	if (blind && rest_is_basic(args, keywords))
		return PyObject_Call(given[0], args, keywords);
	if (PyErr_Occurred())
		return NULL;
	return PyObject_CallFunctionObjArgs(mode->fallback, given[0], args,
					    keywords ? keywords : Py_None, NULL);
}

static PyObject *mode_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
	PyObject *blind, *fallback;
	struct mode *mode;

	if (!PyArg_ParseTuple(args, "O!O", &PyFrozenSet_Type, &blind, &fallback))
		return NULL;
	mode = (struct mode *)PyType_GenericAlloc(type, 0);
	if (mode) {
		mode->blind = Py_NewRef(blind);
		mode->fallback = Py_NewRef(fallback);
	}
	return (PyObject *)mode;
}

static void mode_free(PyObject *self)
{
	struct mode *mode = (struct mode *)self;
	PyTypeObject *type = Py_TYPE(self);

	Py_DecRef(mode->blind);
	Py_DecRef(mode->fallback);
	PyObject_Free(self);
	Py_DecRef((PyObject *)type);
}

static PyObject *index_is_basic(PyObject *Py_UNUSED(self), PyObject *index)
{
	bool basic = is_basic(index, 0);

	return PyErr_Occurred() ? NULL : PyBool_FromLong(basic);
}

static PyMethodDef methods[] = {
	{ "__torch_function__", (PyCFunction)(void (*)(void))torch_function, METH_FASTCALL, NULL },
	{ "is_basic", index_is_basic, METH_O | METH_STATIC, NULL },
	{ 0 },
};

PyType_Spec mode_spec = {
	.name = "ckptfs._core.Mode",
	.basicsize = sizeof(struct mode),
	.flags = Py_TPFLAGS_DEFAULT,
	.slots = (PyType_Slot[]){ { Py_tp_new, mode_new },
				  { Py_tp_methods, methods },
				  { Py_tp_dealloc, mode_free },
				  { 0 } },
};
