/* The module, and what its functions share. */
#include "core.h"

PyObject *raise_error(const struct ckptfs_error *err)
{
	AUTO_DECREF PyObject *message = NULL, *args = NULL;

	if (PyErr_Occurred())
		return NULL;
	message = name_to_str(err->message, strlen(err->message));
	if (!message)
		return NULL;
	if (err->code == EINVAL || err->code == ENOMEM) {
		PyErr_SetObject(err->code == EINVAL ? PyExc_ValueError : PyExc_MemoryError,
				message);
		return NULL;
	}
	args = Py_BuildValue("iO", err->code, message);
	if (args)
		PyErr_SetObject(PyExc_OSError, args);
	return NULL;
}

PyObject *none_or_error(int rc, const struct ckptfs_error *err)
{
	return rc < 0 || PyErr_Occurred() ? raise_error(err) : Py_NewRef(Py_None);
}

PyObject *name_to_str(const char *name, size_t len)
{
	return PyUnicode_DecodeUTF8(name, (Py_ssize_t)len, "surrogateescape");
}

PyObject *dims_to_tuple(int count, const int64_t *terms)
{
	AUTO_DECREF PyObject *tuple = PyTuple_New(count);

	for (int d = 0; tuple && d < count; d++) {
		PyObject *term = PyLong_FromLongLong(terms[d]);

		if (!term || PyTuple_SetItem(tuple, d, term) < 0)
			return NULL;
	}
	return TAKE(tuple);
}

int to_dims(PyObject *object, void *out)
{
	struct dims *dims = out;
	Py_ssize_t count = object == Py_None ? 0 : PyTuple_Size(object);

	if (count > CKPTFS_MAX_DIMS) {
		PyErr_Format(PyExc_ValueError, "a tensor may have %d dimensions, not %zd",
			     CKPTFS_MAX_DIMS, count);
		return 0;
	}
	dims->count = (int)count;
	dims->terms = object == Py_None ? NULL : dims->room;
	for (int d = 0; d < count && !PyErr_Occurred(); d++)
		dims->room[d] = PyLong_AsLongLong(PyTuple_GetItem(object, d));
	return !PyErr_Occurred();
}

int to_options(PyObject *pairs, void *out)
{
	struct ckptfs_options *options = *(struct ckptfs_options **)out = ckptfs_options_new();
	struct ckptfs_error err;
	const char *key, *value;

	if (!options)
		PyErr_NoMemory();
	for (Py_ssize_t i = 0; !PyErr_Occurred() && i < PyList_Size(pairs); i++)
		if (PyArg_ParseTuple(PyList_GetItem(pairs, i), "sy", &key, &value) &&
		    ckptfs_options_set(options, key, value, &err) < 0)
			raise_error(&err);
	return !PyErr_Occurred();
}

int report_progress(void *callable, uint64_t done, uint64_t total)
{
	PyGILState_STATE state = PyGILState_Ensure();
	bool raised;

	if (!PyErr_Occurred() && !PyErr_CheckSignals() && callable != Py_None)
		Py_DecRef(PyObject_CallFunction(callable, "KK", (unsigned long long)done,
						(unsigned long long)total));
	raised = PyErr_Occurred();
	PyGILState_Release(state);
	return raised;
}

static PyObject *dtype_name(PyObject *Py_UNUSED(module), PyObject *args)
{
	int dtype;

	if (!PyArg_ParseTuple(args, "i", &dtype))
		return NULL;
	return Py_BuildValue("s", ckptfs_dtype_name((enum ckptfs_dtype)dtype));
}

static PyObject *dtype_parse(PyObject *Py_UNUSED(module), PyObject *args)
{
	const char *name;

	return PyArg_ParseTuple(args, "s", &name) ? PyLong_FromLong(ckptfs_dtype_parse(name)) :
						    NULL;
}

static PyObject *shard(PyObject *Py_UNUSED(module), PyObject *args)
{
	long long extent, part, parts;
	int64_t cut[2];

	if (!PyArg_ParseTuple(args, "LLL", &extent, &part, &parts))
		return NULL;
	ckptfs_shard(extent, part, parts, &cut[0], &cut[1]);
	return dims_to_tuple(2, cut);
}

static PyMethodDef functions[] = {
	{ "dtype_name", dtype_name, METH_VARARGS, NULL },
	{ "dtype_parse", dtype_parse, METH_VARARGS, NULL },
	{ "shard", shard, METH_VARARGS, NULL },
	{ 0 },
};

PyMODINIT_FUNC PyInit__core(void);

PyMODINIT_FUNC PyInit__core(void)
{
	static struct PyModuleDef definition = { PyModuleDef_HEAD_INIT, .m_name = "ckptfs._core",
						 .m_methods = functions };
	AUTO_DECREF PyObject *module = PyModule_Create(&definition);
	AUTO_DECREF PyObject *mapping = module ? PyType_FromSpec(&mapping_spec) : NULL;
	AUTO_DECREF PyObject *mode = mapping ? PyType_FromSpec(&mode_spec) : NULL;

	if (!mode || PyModule_AddObjectRef(module, "Mapping", mapping) < 0 ||
	    PyModule_AddObjectRef(module, "Mode", mode) < 0 ||
	    PyModule_AddFunctions(module, checkpoint_functions) < 0 ||
	    PyModule_AddFunctions(module, dense_functions) < 0 ||
	    PyModule_AddFunctions(module, exit_functions) < 0 ||
	    PyModule_AddFunctions(module, key_functions) < 0 ||
	    PyModule_AddFunctions(module, load_functions) < 0 ||
	    PyModule_AddFunctions(module, regions_functions) < 0 ||
	    PyModule_AddFunctions(module, saving_functions) < 0 ||
	    PyModule_AddFunctions(module, step_functions) < 0 ||
	    PyModule_AddFunctions(module, views_functions) < 0 ||
	    PyModule_AddFunctions(module, write_functions) < 0 ||
	    PyModule_AddStringConstant(module, "VERSION", ckptfs_version()) < 0 || !dense_init() ||
	    !watch_exit())
		return NULL;
	return TAKE(module);
}
