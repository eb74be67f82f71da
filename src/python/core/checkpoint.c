/* Opening a checkpoint, and describing what it holds. */
#include "core.h"

#include "base/progress.h"
#include "client/checkpoint.h"
#include "format/dcp/zstd_item.h"
#include "format/pack/delta.h"
#include "store/path.h"

int to_checkpoint(PyObject *object, void *out)
{
	return (*(struct ckptfs **)out = PyCapsule_GetPointer(object, CHECKPOINT_CAPSULE)) != NULL;
}

static void close_capsule(PyObject *capsule)
{
	struct ckptfs *ckpt = PyCapsule_GetPointer(capsule, CHECKPOINT_CAPSULE);
	PyThreadState *state = PyEval_SaveThread();

	ckptfs_close(ckpt);
	PyEval_RestoreThread(state);
}

struct opening {
	const char **paths;
	size_t count;
	const struct ckptfs_options *options;
	struct ckptfs **out;
};

static int open_paths(void *arg, struct progress *Py_UNUSED(progress), struct ckptfs_error *err)
{
	const struct opening *opening = arg;

	return ckptfs_open_files(opening->paths, opening->count, opening->options, opening->out,
				 err);
}

/* A server may keep us waiting, so it is asked on a thread that Ctrl-C can cancel. */
static int open_patiently(struct opening *opening, struct ckptfs_error *err)
{
	struct task task = { .run = open_paths, .arg = opening };

	if (!opening->count || !path_is_url(opening->paths[0]))
		return open_paths(opening, NULL, err);
	TRY(task_start(&task, err));
	return task_wait(&task, report_progress, Py_None, err);
}

static PyObject *clean_path(PyObject *Py_UNUSED(module), PyObject *given)
{
	AUTO_FREE char *clean = NULL;
	struct ckptfs_error err;
	const char *path;

	if (!PyArg_Parse(given, "y", &path))
		return NULL;
	return path_clean(path, &clean, &err) < 0 ? raise_error(&err) :
						    PyUnicode_DecodeFSDefault(clean);
}

static PyObject *open_checkpoint(PyObject *Py_UNUSED(module), PyObject *args)
{
	CLEANUP(ckptfs_options_freep) struct ckptfs_options *options = NULL;
	AUTO_FREE const char **paths = NULL;
	struct ckptfs_error err;
	struct ckptfs *ckpt = NULL;
	PyObject *given, *capsule;
	Py_ssize_t count;
	int defers_base = 0;

	if (!PyArg_ParseTuple(args, "O!O&|p", &PyTuple_Type, &given, to_options, &options,
			      &defers_base))
		return NULL;
	if (defers_base)
		ckptfs_options_defer_base(options);
	count = PyTuple_Size(given);
	paths = calloc((size_t)count + 1, sizeof(*paths));
	if (!paths)
		return PyErr_NoMemory();
	for (Py_ssize_t i = 0; i < count; i++)
		if (!PyArg_Parse(PyTuple_GetItem(given, i), "y", &paths[i]))
			return NULL;
	if (WITHOUT_GIL(open_patiently(&(struct opening){ paths, (size_t)count, options, &ckpt },
				       &err)) < 0)
		return raise_error(&err);
	capsule = PyErr_Occurred() ? NULL : PyCapsule_New(ckpt, CHECKPOINT_CAPSULE, close_capsule);
	if (!capsule)
		ckptfs_close(ckpt);
	return capsule;
}

static PyObject *format(PyObject *Py_UNUSED(module), PyObject *capsule)
{
	struct ckptfs *ckpt;

	return to_checkpoint(capsule, &ckpt) ? PyUnicode_FromString(ckptfs_format(ckpt)) : NULL;
}

static PyObject *is_delta(PyObject *Py_UNUSED(module), PyObject *capsule)
{
	struct ckptfs *ckpt;

	if (!to_checkpoint(capsule, &ckpt))
		return NULL;
	return PyBool_FromLong(packs_of(ckpt->catalog) && packs_of(ckpt->catalog)->reference);
}

static PyObject *stamp(PyObject *Py_UNUSED(module), PyObject *capsule)
{
	struct ckptfs *ckpt;
	uint64_t sum = 0;

	if (!to_checkpoint(capsule, &ckpt))
		return NULL;
	for (size_t i = 0; i < ckpt->catalog->files.count; i++)
		if (ckpt->catalog->files.items[i]->role != FILE_ASSET)
			sum += file_stamp(&ckpt->catalog->files.items[i]->file);
	return PyLong_FromUnsignedLongLong(sum);
}

static const char *tensor_name(const struct ckptfs *ckpt, size_t tensor, size_t *len)
{
	struct ckptfs_tensor_info info;

	if (ckptfs_tensor_info(ckpt, tensor, &info) < 0)
		return NULL;
	*len = info.name_len;
	return info.name;
}

/* A dict from each name to its index. */
static PyObject *index_names(PyObject *capsule,
			     const char *(*name_of)(const struct ckptfs *, size_t, size_t *))
{
	AUTO_DECREF PyObject *names = PyDict_New();
	struct ckptfs *ckpt;
	const char *name;
	size_t len;

	if (!names || !to_checkpoint(capsule, &ckpt))
		return NULL;
	for (size_t i = 0; (name = name_of(ckpt, i, &len)); i++) {
		AUTO_DECREF PyObject *key = name_to_str(name, len);
		AUTO_DECREF PyObject *index = key ? PyLong_FromSize_t(i) : NULL;

		if (!index || PyDict_SetItem(names, key, index) < 0)
			return NULL;
	}
	return TAKE(names);
}

static PyObject *tensor_names(PyObject *Py_UNUSED(module), PyObject *capsule)
{
	return index_names(capsule, tensor_name);
}

static PyObject *value_names(PyObject *Py_UNUSED(module), PyObject *capsule)
{
	return index_names(capsule, ckptfs_value_name);
}

static const char *asset_name(const struct ckptfs *ckpt, size_t asset, size_t *len)
{
	const char *name = ckptfs_asset_name(ckpt, asset);

	*len = name ? strlen(name) : 0;
	return name;
}

static PyObject *asset_names(PyObject *Py_UNUSED(module), PyObject *capsule)
{
	return index_names(capsule, asset_name);
}

static PyObject *read_asset(PyObject *Py_UNUSED(module), PyObject *args)
{
	AUTO_FREE char *data = NULL;
	struct ckptfs_error err;
	struct ckptfs *ckpt;
	const char *name;
	size_t len;

	if (!PyArg_ParseTuple(args, "O&y", to_checkpoint, &ckpt, &name))
		return NULL;
	if (WITHOUT_GIL(ckptfs_asset_read(ckpt, name, &data, &len, &err)) < 0)
		return raise_error(&err);
	return PyBytes_FromStringAndSize(data, (Py_ssize_t)len);
}

static PyObject *tensor_info(PyObject *Py_UNUSED(module), PyObject *args)
{
	struct ckptfs_tensor_info info;
	struct ckptfs *ckpt;
	Py_ssize_t tensor;

	if (!PyArg_ParseTuple(args, "O&n", to_checkpoint, &ckpt, &tensor))
		return NULL;
	if (ckptfs_tensor_info(ckpt, (size_t)tensor, &info) < 0)
		return PyErr_Format(PyExc_IndexError, "no tensor %zd", tensor);
	return Py_BuildValue("iNKn", info.dtype, dims_to_tuple(info.ndim, info.shape),
			     (unsigned long long)info.nbytes, (Py_ssize_t)info.tied_to);
}

/* DCP may compress a blob, and Python has no zstd. */
static PyObject *decompress(const char *data, size_t len)
{
	struct source frame = source_of_memory("a value", data, len);
	CLEANUP(zstd_source_close) struct source content = { 0 };
	AUTO_DECREF PyObject *bytes = NULL;
	struct ckptfs_error err;

	if (zstd_source_open(&content, &frame, &err))
		return raise_error(&err);
	bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)content.size);
	if (bytes && source_read(&content, PyBytes_AsString(bytes), content.size, 0, &err))
		return raise_error(&err);
	return TAKE(bytes);
}

static PyObject *read_value(PyObject *Py_UNUSED(module), PyObject *args)
{
	AUTO_FREE char *data = NULL;
	struct ckptfs_error err;
	struct ckptfs *ckpt;
	Py_ssize_t value;
	size_t len;
	int blob, rc;

	if (!PyArg_ParseTuple(args, "O&np", to_checkpoint, &ckpt, &value, &blob))
		return NULL;
	rc = WITHOUT_GIL(ckptfs_value_read(ckpt, (size_t)value,
					   blob ? CKPTFS_VALUE_BLOB : CKPTFS_VALUE_TEXT, &data,
					   &len, &err));
	if (rc == -ENOENT && blob)
		return Py_NewRef(Py_None);
	if (rc == 0 && blob && zstd_is_frame((const uint8_t *)data, len))
		return decompress(data, len);
	return rc < 0 ? raise_error(&err) : PyBytes_FromStringAndSize(data, (Py_ssize_t)len);
}

PyMethodDef checkpoint_functions[] = {
	{ "clean_path", clean_path, METH_O, NULL },
	{ "open", open_checkpoint, METH_VARARGS, NULL },
	{ "format", format, METH_O, NULL },
	{ "is_delta", is_delta, METH_O, NULL },
	{ "stamp", stamp, METH_O, NULL },
	{ "tensor_names", tensor_names, METH_O, NULL },
	{ "value_names", value_names, METH_O, NULL },
	{ "asset_names", asset_names, METH_O, NULL },
	{ "read_asset", read_asset, METH_VARARGS, NULL },
	{ "tensor_info", tensor_info, METH_VARARGS, NULL },
	{ "read_value", read_value, METH_VARARGS, NULL },
	{ 0 },
};
