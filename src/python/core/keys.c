/* What the catalog knows of how a state dict was nested, and its values' kinds and forms. */
#include "client/checkpoint.h"
#include "core.h"
#include "format/torch/blob.h"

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

static PyObject *versions(PyObject *Py_UNUSED(module), PyObject *capsule)
{
	struct ckptfs *ckpt;

	if (!to_checkpoint(capsule, &ckpt))
		return NULL;
	return name_to_str(ckpt->catalog->versions.data ?: "", ckpt->catalog->versions.len);
}

static PyObject *pickle_to_json(PyObject *Py_UNUSED(module), PyObject *args)
{
	CLEANUP(pickle_free) struct pickle pickle = { 0 };
	CLEANUP(buf_free) struct buf text = { 0 };
	struct allowance allowance;
	struct ckptfs_error err;
	struct source source;
	const char *data;
	Py_ssize_t len;

	if (!PyArg_ParseTuple(args, "y#", &data, &len))
		return NULL;
	source = source_of_memory("a value", data, (size_t)len);
	if (pickle_read(&pickle, &source, 0, source.size, &err) < 0)
		return Py_NewRef(Py_None);
	allowance = allowance_of(&pickle);
	if (pickle_describe(&pickle, pickle.root, &allowance, &text, &err) != VALUE_JSON)
		return Py_NewRef(Py_None);
	return name_to_str(text.data, text.len);
}

static PyObject *pickle_to_blob(PyObject *Py_UNUSED(module), PyObject *args)
{
	CLEANUP(buf_free) struct buf blob = { 0 };
	struct ckptfs_error err;
	const char *data;
	Py_ssize_t len;

	if (!PyArg_ParseTuple(args, "y#", &data, &len))
		return NULL;
	if (blob_of_pickle(data, (size_t)len, &blob, &err) < 0)
		return raise_error(&err);
	return PyBytes_FromStringAndSize(blob.data, (Py_ssize_t)blob.len);
}

PyMethodDef key_functions[] = {
	{ "nesting", nesting, METH_VARARGS, NULL },
	{ "value_kind", value_kind, METH_VARARGS, NULL },
	{ "versions", versions, METH_O, NULL },
	{ "pickle_to_json", pickle_to_json, METH_VARARGS, NULL },
	{ "pickle_to_blob", pickle_to_blob, METH_VARARGS, NULL },
	{ 0 },
};
