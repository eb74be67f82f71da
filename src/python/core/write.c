/* Writing packs. */
#include "catalog/nesting.h"
#include "client/checkpoint.h"
#include "core.h"
#include "write/safetensors.h"

static int keep_nesting(struct ckptfs_writer *writer, const char *text, const char **out,
			struct ckptfs_error *err)
{
	return catalog_keep_nesting(writer->contents, text, strlen(text), out, err);
}

/* The box of a lazy tensor: its checkpoint, index, start and size. False with an exception. */
static bool find_box(struct ckptfs_writer *writer, PyObject *box, struct origin *origin)
{
	struct arena *arena = &writer->contents->arena;
	struct ckptfs_error err;
	struct dims start, size;
	struct ckptfs *ckpt;
	Py_ssize_t index;

	if (!PyArg_ParseTuple(box, "O&nO&O&", to_checkpoint, &ckpt, &index, to_dims, &start,
			      to_dims, &size))
		return false;
	if (checkpoint_tensor(ckpt, (size_t)index, &origin->tensor, &err) < 0)
		return raise_error(&err);
	origin->catalog = ckpt->catalog;
	origin->start = arena_copy(arena, start.room, start.count * sizeof(int64_t));
	origin->size = arena_copy(arena, size.room, size.count * sizeof(int64_t));
	return (origin->start && origin->size) || PyErr_NoMemory();
}

static void add_tensor(struct ckptfs_writer *writer, PyObject *entry)
{
	struct dims shape, start, size;
	unsigned long long address;
	struct ckptfs_source source;
	struct ckptfs_error err;
	Py_ssize_t name_len;
	const char *name, *nesting;
	PyObject *owner;
	struct origin origin;
	int dtype, cuda, steady;

	if (!PyArg_ParseTuple(entry, "y#siO&O&O&OKpp", &name, &name_len, &nesting, &dtype, to_dims,
			      &shape, to_dims, &start, to_dims, &size, &owner, &address, &cuda,
			      &steady))
		return;
	origin = (struct origin){ .data = as_pointer(address),
				  .memory = cuda ? CKPTFS_MEMORY_CUDA : CKPTFS_MEMORY_HOST,
				  .steady = steady };
	if (PyTuple_Check(owner) && !find_box(writer, owner, &origin))
		return;
	source = (struct ckptfs_source){
		.name = name,
		.name_len = (size_t)name_len,
		.dtype = (enum ckptfs_dtype)dtype,
		.ndim = shape.count,
		.shape = shape.terms,
		.start = start.terms,
		.size = size.terms,
	};
	if (start.count != shape.count || size.count != shape.count)
		PyErr_Format(PyExc_ValueError, "tensor '%s': the chunk does not fit it", name);
	else if (writer_add_source(writer, &source, origin, &err) < 0 ||
		 keep_nesting(writer, nesting,
			      &catalog_tensor(writer->contents, name, source.name_len)->nesting,
			      &err) < 0)
		raise_error(&err);
}

static void add_value(struct ckptfs_writer *writer, PyObject *entry)
{
	const char *name, *nesting, *text, *blob;
	Py_ssize_t name_len, blob_len;
	struct ckptfs_error err;
	struct value *value;
	int kind;

	if (!PyArg_ParseTuple(entry, "y#sizz#", &name, &name_len, &nesting, &kind, &text, &blob,
			      &blob_len))
		return;
	if (ckptfs_writer_add_value(writer, name, (size_t)name_len, text, blob, (size_t)blob_len,
				    &err) < 0) {
		raise_error(&err);
		return;
	}
	value = catalog_value(writer->contents, name, (size_t)name_len);
	value->kind = (enum value_kind)kind;
	if (keep_nesting(writer, nesting, &value->nesting, &err) < 0)
		raise_error(&err);
}

static void add_stream(struct ckptfs_writer *writer, PyObject *entry)
{
	unsigned long long stream;
	struct ckptfs_error err;
	int device;

	if (PyArg_ParseTuple(entry, "iK", &device, &stream) &&
	    ckptfs_writer_after_stream(writer, device, (void *)(uintptr_t)stream, &err) < 0)
		raise_error(&err);
}

static PyObject *write_pack(PyObject *Py_UNUSED(module), PyObject *args)
{
	CLEANUP(ckptfs_options_freep) struct ckptfs_options *options = NULL;
	CLEANUP(ckptfs_writer_freep) struct ckptfs_writer *writer = NULL;
	PyObject *tensors, *values, *streams, *progress, *staging;
	unsigned long long save_id;
	struct ckptfs_error err;
	unsigned flags, part;
	const char *path, *versions, *base;
	Py_ssize_t versions_len;
	int safetensors;
	Py_ssize_t base_len;

	if (!PyArg_ParseTuple(args, "yKIIz#pO&O!O!y#O!OO", &path, &save_id, &part, &flags, &base,
			      &base_len, &safetensors, to_options, &options, &PyList_Type, &tensors,
			      &PyList_Type, &values, &versions, &versions_len, &PyList_Type,
			      &streams, &progress, &staging))
		return NULL;
	if (WITHOUT_GIL(save_id ? ckptfs_writer_new_part(path, save_id, part, flags, options,
							 &writer, &err) :
				  ckptfs_writer_new(path, flags, options, &writer, &err)) < 0)
		return raise_error(&err);
	if (base && WITHOUT_GIL(ckptfs_writer_set_base(writer, base, &err)) < 0)
		return raise_error(&err);
	buf_add(&writer->contents->versions, versions, (size_t)versions_len);
	if (writer->contents->versions.failed)
		return PyErr_NoMemory();
	for (Py_ssize_t i = 0; !PyErr_Occurred() && i < PyList_Size(tensors); i++)
		add_tensor(writer, PyList_GetItem(tensors, i));
	for (Py_ssize_t i = 0; !PyErr_Occurred() && i < PyList_Size(values); i++)
		add_value(writer, PyList_GetItem(values, i));
	for (Py_ssize_t i = 0; !PyErr_Occurred() && i < PyList_Size(streams); i++)
		add_stream(writer, PyList_GetItem(streams, i));
	if (PyErr_Occurred())
		return NULL;
	if (staging != Py_None)
		return start_writing(&writer, staging, args);
	return none_or_error(
		WITHOUT_GIL((safetensors ? writer_finish_safetensors : ckptfs_writer_finish)(
			writer, report_progress, progress, &err)),
		&err);
}

static PyObject *new_save_id(PyObject *Py_UNUSED(module), PyObject *args)
{
	struct ckptfs_error err;
	const char *folder;
	uint64_t save_id;

	if (!PyArg_ParseTuple(args, "y", &folder))
		return NULL;
	if (WITHOUT_GIL(ckptfs_new_save_id(folder, &save_id, &err)) < 0)
		return raise_error(&err);
	return PyLong_FromUnsignedLongLong(save_id);
}

static PyObject *commit(PyObject *Py_UNUSED(module), PyObject *args)
{
	unsigned long long save_id;
	struct ckptfs_error err;
	const char *folder;
	unsigned parts;

	if (!PyArg_ParseTuple(args, "yKI", &folder, &save_id, &parts))
		return NULL;
	return none_or_error(WITHOUT_GIL(ckptfs_commit(folder, save_id, parts, &err)), &err);
}

PyMethodDef write_functions[] = {
	{ "write_pack", write_pack, METH_VARARGS, NULL },
	{ "new_save_id", new_save_id, METH_VARARGS, NULL },
	{ "commit", commit, METH_VARARGS, NULL },
	{ 0 },
};
