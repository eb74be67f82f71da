/* Stagings, and writers that have been started. Any thread may wait for a writer's copy. */
#include "catalog/cast.h"
#include "core.h"
#include "format/pack/entries.h"
#include "write/writer.h"

#define STAGING_CAPSULE "ckptfs.staging"
#define WRITING_CAPSULE "ckptfs.writing"

/* A forked child has neither the threads nor the memory of these, so it leaves them alone. */
struct owned {
	void *object;
	pid_t process;
	PyObject *needs; /* what must outlive it */
};

static void free_capsule(PyObject *capsule)
{
	const char *kind = PyCapsule_GetName(capsule);
	AUTO_FREE struct owned *owned = PyCapsule_GetPointer(capsule, kind);
	PyThreadState *state = PyEval_SaveThread();

	if (owned->process == getpid() && !strcmp(kind, STAGING_CAPSULE))
		ckptfs_staging_free(owned->object);
	else if (owned->process == getpid())
		ckptfs_writer_free(owned->object);
	PyEval_RestoreThread(state);
	Py_DecRef(owned->needs);
}

/* Its object is to be set. */
static PyObject *new_capsule(const char *kind, struct owned **out)
{
	AUTO_FREE struct owned *owned = calloc(1, sizeof(*owned));
	PyObject *capsule = owned ? PyCapsule_New(owned, kind, free_capsule) : NULL;

	if (!capsule) {
		PyErr_NoMemory();
		return NULL;
	}
	owned->process = getpid();
	*out = TAKE(owned);
	return capsule;
}

static void *object_of(PyObject *capsule, const char *kind)
{
	const struct owned *owned = PyCapsule_GetPointer(capsule, kind);

	if (owned && owned->process != getpid())
		return PyErr_Format(PyExc_RuntimeError,
				    "a forked child cannot use its parent's saver");
	return owned ? owned->object : NULL;
}

static int to_writer(PyObject *capsule, void *out)
{
	return (*(struct ckptfs_writer **)out = object_of(capsule, WRITING_CAPSULE)) != NULL;
}

static PyObject *staging_new(PyObject *Py_UNUSED(module), PyObject *args)
{
	CLEANUP(ckptfs_options_freep) struct ckptfs_options *options = NULL;
	AUTO_DECREF PyObject *capsule = NULL;
	struct ckptfs_staging *staging;
	uint64_t limit = UINT64_MAX;
	struct ckptfs_error err;
	struct owned *owned;
	const char *size;

	if (!PyArg_ParseTuple(args, "zO&", &size, to_options, &options) ||
	    !(capsule = new_capsule(STAGING_CAPSULE, &owned)))
		return NULL;
	if ((size && parse_size("staging", size, 0, INT64_MAX, &limit, &err) < 0) ||
	    ckptfs_staging_new(limit, options, &staging, &err) < 0)
		return raise_error(&err);
	owned->object = staging;
	return TAKE(capsule);
}

static PyObject *staging_size(PyObject *Py_UNUSED(module), PyObject *capsule)
{
	struct ckptfs_staging *staging = object_of(capsule, STAGING_CAPSULE);

	return staging ? PyLong_FromUnsignedLongLong(ckptfs_staging_size(staging)) : NULL;
}

PyObject *start_writing(struct ckptfs_writer **writer, PyObject *staging_capsule, PyObject *needs)
{
	struct ckptfs_staging *staging = object_of(staging_capsule, STAGING_CAPSULE);
	AUTO_DECREF PyObject *capsule = NULL;
	struct ckptfs_error err;
	struct owned *owned;

	if (!staging || !(capsule = new_capsule(WRITING_CAPSULE, &owned)))
		return NULL;
	owned->needs = Py_NewRef(needs);
	owned->object = TAKE(*writer);
	if (WITHOUT_GIL(ckptfs_writer_start(owned->object, staging, &err)) < 0)
		return raise_error(&err);
	return TAKE(capsule);
}

static PyObject *writing_wait_copied(PyObject *Py_UNUSED(module), PyObject *args)
{
	struct ckptfs_writer *writer;
	struct ckptfs_error err;
	int all;

	if (!PyArg_ParseTuple(args, "O&p", to_writer, &writer, &all))
		return NULL;
	return none_or_error(
		WITHOUT_GIL(ckptfs_writer_wait_copied(writer, all ? 0 : CKPTFS_WAIT_UNSTEADY,
						      report_progress, Py_None, &err)),
		&err);
}

/* Without a callback it never asks for the GIL. */
static PyObject *writing_finish(PyObject *Py_UNUSED(module), PyObject *args)
{
	struct ckptfs_writer *writer;
	struct ckptfs_error err;
	PyObject *progress;

	if (!PyArg_ParseTuple(args, "O&O", to_writer, &writer, &progress))
		return NULL;
	return none_or_error(
		WITHOUT_GIL(ckptfs_writer_finish(
			writer, progress == Py_None ? NULL : report_progress, progress, &err)),
		&err);
}

static PyObject *writing_cancel(PyObject *Py_UNUSED(module), PyObject *capsule)
{
	struct ckptfs_writer *writer;

	if (!to_writer(capsule, &writer))
		return NULL;
	writer->task.progress.cancelled = true;
	Py_RETURN_NONE;
}

static void declare(struct catalog *catalog, PyObject *entry)
{
	struct ckptfs_error err;
	struct tensor *tensor;
	struct dims shape;
	const char *name;
	Py_ssize_t len;
	int dtype;

	if (PyArg_ParseTuple(entry, "y#iO&", &name, &len, &dtype, to_dims, &shape) &&
	    pack_declare_tensor(catalog, catalog->path, name, (size_t)len, (enum ckptfs_dtype)dtype,
				shape.count, shape.terms, &tensor, &err) < 0)
		raise_error(&err);
}

static PyObject *cast_dtypes(PyObject *Py_UNUSED(module), PyObject *args)
{
	CLEANUP(ckptfs_options_freep) struct ckptfs_options *options = NULL;
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;
	AUTO_FREE char *codes = NULL;
	struct ckptfs_error err;
	PyObject *tensors;

	if (!PyArg_ParseTuple(args, "O!O&", &PyList_Type, &tensors, to_options, &options))
		return NULL;
	if (catalog_new("dtype", NULL, &catalog, &err) < 0)
		return raise_error(&err);
	for (Py_ssize_t i = 0; !PyErr_Occurred() && i < PyList_Size(tensors); i++)
		declare(catalog, PyList_GetItem(tensors, i));
	if (PyErr_Occurred() || catalog_cast(catalog, options->dtype, &err) < 0)
		return raise_error(&err);
	codes = malloc(catalog->tensors.count + 1);
	if (!codes)
		return PyErr_NoMemory();
	for (size_t i = 0; i < catalog->tensors.count; i++)
		codes[i] = (char)catalog->tensors.items[i]->dtype;
	return PyBytes_FromStringAndSize(codes, (Py_ssize_t)catalog->tensors.count);
}

static PyObject *checksum(PyObject *Py_UNUSED(module), PyObject *args)
{
	unsigned long long address, size, seed;

	if (!PyArg_ParseTuple(args, "KKK", &address, &size, &seed))
		return NULL;
	return PyLong_FromUnsignedLongLong(pack_checksum(as_pointer(address), size, seed));
}

PyMethodDef saving_functions[] = {
	{ "staging_new", staging_new, METH_VARARGS, NULL },
	{ "staging_size", staging_size, METH_O, NULL },
	{ "writing_wait_copied", writing_wait_copied, METH_VARARGS, NULL },
	{ "writing_finish", writing_finish, METH_VARARGS, NULL },
	{ "writing_cancel", writing_cancel, METH_O, NULL },
	{ "cast_dtypes", cast_dtypes, METH_VARARGS, NULL },
	{ "checksum", checksum, METH_VARARGS, NULL },
	{ 0 },
};
