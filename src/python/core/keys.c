/* What the catalog knows of how a state dict was nested, and of its values' kinds. */
#include "client/checkpoint.h"
#include "core.h"

static PyObject *nesting(PyObject *Py_UNUSED(module), PyObject *args)
{
	const struct tensor *tensor;
	const struct value *value;
	struct ckptfs *ckpt;
	const char *name;
	Py_ssize_t len;

	if (!PyArg_ParseTuple(args, "O&y#", to_checkpoint, &ckpt, &name, &len))
		return NULL;
	tensor = catalog_tensor(ckpt->catalog, name, (size_t)len);
	value = tensor ? NULL : catalog_value(ckpt->catalog, name, (size_t)len);
	return Py_BuildValue("y", tensor ? tensor->nesting : value ? value->nesting : NULL);
}

static PyObject *value_kind(PyObject *Py_UNUSED(module), PyObject *args)
{
	struct ckptfs *ckpt;
	Py_ssize_t value;

	if (!PyArg_ParseTuple(args, "O&n", to_checkpoint, &ckpt, &value))
		return NULL;
	if ((size_t)value >= ckpt->catalog->values.count)
		return PyErr_Format(PyExc_IndexError, "no value %zd", value);
	return PyLong_FromLong(ckpt->catalog->values.items[value]->kind);
}

PyMethodDef key_functions[] = {
	{ "nesting", nesting, METH_VARARGS, NULL },
	{ "value_kind", value_kind, METH_VARARGS, NULL },
	{ 0 },
};
