/* The files of a Saver's steps, on a disk or in a bucket. */
#include "core.h"
#include "format/pack/delta.h"
#include "format/pack/stored.h"
#include "store/relative.h"
#include "write/output.h"

#define FOLDER_CAPSULE "ckptfs.folder"

static PyObject *join(PyObject *Py_UNUSED(module), PyObject *args)
{
	AUTO_FREE char *path = NULL;
	const char *folder, *name;

	if (!PyArg_ParseTuple(args, "yy", &folder, &name))
		return NULL;
	path = path_join(folder, name);
	return path ? PyBytes_FromString(path) : PyErr_NoMemory();
}

static PyObject *list_folder(PyObject *Py_UNUSED(module), PyObject *args)
{
	CLEANUP(string_list_free) struct string_list names = { 0 };
	AUTO_DECREF PyObject *list = NULL;
	struct ckptfs_error err;
	const char *path;
	ONE_LOOK;

	if (!PyArg_ParseTuple(args, "y", &path))
		return NULL;
	if (WITHOUT_GIL(path_list(path, 0, &names, &err)) < 0)
		return raise_error(&err);
	list = PyList_New((Py_ssize_t)names.count);
	for (size_t i = 0; list && i < names.count; i++) {
		PyObject *name = PyBytes_FromString(names.items[i]);

		if (!name || PyList_SetItem(list, (Py_ssize_t)i, name) < 0)
			return NULL;
	}
	return TAKE(list);
}

static int read_start(const char *path, char *text, size_t *len, struct ckptfs_error *err)
{
	AUTO_FREE char *absolute = NULL;
	struct file file;
	CLEANUP(io_free) struct io io = { 0 };
	struct source source;

	TRY(path_absolute(path, &absolute, err));
	TRY(file_find(&file, absolute, &io, err));
	source = source_of_file(&file, &io);
	*len = MIN(*len, source.size);
	return source_read(&source, text, *len, 0, err);
}

static PyObject *read_note(PyObject *Py_UNUSED(module), PyObject *args)
{
	char text[16 * KIB];
	size_t len = sizeof(text);
	struct ckptfs_error err;
	const char *path;

	if (!PyArg_ParseTuple(args, "y", &path))
		return NULL;
	if (WITHOUT_GIL(read_start(path, text, &len, &err)) < 0)
		return raise_error(&err);
	return PyBytes_FromStringAndSize(text, (Py_ssize_t)len);
}

static int write_whole(const char *path, const char *text, size_t len, struct ckptfs_error *err)
{
	CLEANUP(output_close) struct output out = { 0 };

	TRY(output_open(&out, path, false, err));
	TRY(output_write(&out, text, len, 0, err));
	return output_publish(&out, len, err);
}

static PyObject *write_note(PyObject *Py_UNUSED(module), PyObject *args)
{
	struct ckptfs_error err;
	const char *path, *text;
	Py_ssize_t len;

	if (!PyArg_ParseTuple(args, "yy#", &path, &text, &len))
		return NULL;
	return none_or_error(WITHOUT_GIL(write_whole(path, text, (size_t)len, &err)), &err);
}

static PyObject *remove_files(PyObject *Py_UNUSED(module), PyObject *args)
{
	CLEANUP(string_list_free) struct string_list names = { 0 };
	struct ckptfs_error err;
	const char *folder;
	PyObject *list;

	if (!PyArg_ParseTuple(args, "yO!", &folder, &PyList_Type, &list))
		return NULL;
	for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
		const char *name = PyBytes_AsString(PyList_GetItem(list, i));

		if (!name)
			return NULL;
		if (string_list_add(&names, name))
			return PyErr_NoMemory();
	}
	return none_or_error(WITHOUT_GIL(path_remove(folder, &names, &err)), &err);
}

static PyObject *committed_id(PyObject *Py_UNUSED(module), PyObject *args)
{
	struct ckptfs_error err;
	const char *folder;
	uint64_t save_id;
	size_t parts;
	ONE_LOOK;

	if (!PyArg_ParseTuple(args, "y", &folder))
		return NULL;
	if (WITHOUT_GIL(pack_peek_commit(folder, &save_id, &parts, &err)) < 0)
		return raise_error(&err);
	return PyLong_FromUnsignedLongLong(save_id);
}

/* Calls a function that makes one path of another, or none. */
static PyObject *derive_path(PyObject *given,
			     int (*derive)(const char *, char **, struct ckptfs_error *))
{
	AUTO_FREE char *result = NULL;
	struct ckptfs_error err;
	const char *path;
	ONE_LOOK;

	if (!PyArg_Parse(given, "y", &path))
		return NULL;
	if (WITHOUT_GIL(derive(path, &result, &err)) < 0)
		return raise_error(&err);
	return Py_BuildValue("y", result);
}

static PyObject *real_path(PyObject *Py_UNUSED(module), PyObject *path)
{
	return derive_path(path, path_real);
}

static PyObject *base_of(PyObject *Py_UNUSED(module), PyObject *path)
{
	return derive_path(path, delta_peek_base);
}

/* A forked child must not remove its parent's folder, so only folder_close() does that. */
static void free_folder(PyObject *capsule)
{
	free(PyCapsule_GetPointer(capsule, FOLDER_CAPSULE));
}

static int open_hidden(struct output *out, const char *path, struct ckptfs_error *err)
{
	int rc = output_open_folder(out, path, err);

	if (rc < 0 || out->sequential)
		output_close(out);
	return rc;
}

static PyObject *folder_open(PyObject *Py_UNUSED(module), PyObject *args)
{
	struct output *out = calloc(1, sizeof(*out));
	AUTO_DECREF PyObject *capsule =
		out ? PyCapsule_New(out, FOLDER_CAPSULE, free_folder) : NULL;
	struct ckptfs_error err;
	const char *path;

	if (!capsule) {
		free(out);
		return PyErr_NoMemory();
	}
	if (!PyArg_ParseTuple(args, "y", &path))
		return NULL;
	if (WITHOUT_GIL(open_hidden(out, path, &err)) < 0)
		return raise_error(&err);
	return out->path ? Py_BuildValue("Oy", capsule, out->temp) : Py_NewRef(Py_None);
}

static PyObject *folder_publish(PyObject *Py_UNUSED(module), PyObject *capsule)
{
	struct output *out = PyCapsule_GetPointer(capsule, FOLDER_CAPSULE);
	struct ckptfs_error err;

	return out ? none_or_error(WITHOUT_GIL(output_publish(out, 0, &err)), &err) : NULL;
}

static PyObject *folder_close(PyObject *Py_UNUSED(module), PyObject *capsule)
{
	struct output *out = PyCapsule_GetPointer(capsule, FOLDER_CAPSULE);
	PyThreadState *state;

	if (!out)
		return NULL;
	state = PyEval_SaveThread();
	output_close(out);
	PyEval_RestoreThread(state);
	Py_RETURN_NONE;
}

PyMethodDef step_functions[] = {
	{ "join", join, METH_VARARGS, NULL },
	{ "list_folder", list_folder, METH_VARARGS, NULL },
	{ "read_note", read_note, METH_VARARGS, NULL },
	{ "write_note", write_note, METH_VARARGS, NULL },
	{ "remove_files", remove_files, METH_VARARGS, NULL },
	{ "committed_id", committed_id, METH_VARARGS, NULL },
	{ "real_path", real_path, METH_O, NULL },
	{ "base_of", base_of, METH_O, NULL },
	{ "folder_open", folder_open, METH_VARARGS, NULL },
	{ "folder_publish", folder_publish, METH_O, NULL },
	{ "folder_close", folder_close, METH_O, NULL },
	{ 0 },
};
