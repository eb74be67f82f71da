/* Loads. One thread at a time may use each. */
#include "core.h"

#include <sys/mman.h>

#include "client/load.h"

#define LOAD_CAPSULE "ckptfs.load"
#define MARKS_CAPSULE "ckptfs.marks"
#define HUGE_PAGE (2 * MIB)

struct load {
	struct ckptfs_load *load;
	struct ckptfs *ckpt;
	PyObject *owners; /* a list: the checkpoint and every destination outlive the load */
};

static int to_load(PyObject *object, void *out)
{
	return (*(struct load **)out = PyCapsule_GetPointer(object, LOAD_CAPSULE)) != NULL;
}

static void load_free(struct load *load)
{
	if (load->load) {
		PyThreadState *state = PyEval_SaveThread();

		ckptfs_load_free(load->load);
		PyEval_RestoreThread(state);
	}
	Py_DecRef(load->owners);
	free(load);
}
DEFINE_CLEANUP(struct load, load_free)

static void free_capsule(PyObject *capsule)
{
	load_free(PyCapsule_GetPointer(capsule, LOAD_CAPSULE));
}

static PyObject *load_new(PyObject *Py_UNUSED(module), PyObject *checkpoint)
{
	CLEANUP(load_freep) struct load *load = calloc(1, sizeof(*load));
	struct ckptfs_error err;
	PyObject *capsule;

	if (!load)
		return PyErr_NoMemory();
	load->owners = Py_BuildValue("[O]", checkpoint);
	if (!load->owners || !to_checkpoint(checkpoint, &load->ckpt))
		return NULL;
	if (ckptfs_load_new(load->ckpt, &load->load, &err) < 0)
		return raise_error(&err);
	capsule = PyCapsule_New(load, LOAD_CAPSULE, free_capsule);
	if (capsule)
		load = NULL;
	return capsule;
}

static bool fits(const struct dims *dims, int ndim)
{
	return !dims->terms || dims->count == ndim;
}

static PyObject *load_add(PyObject *Py_UNUSED(module), PyObject *args)
{
	struct dims start, size, strides;
	struct ckptfs_tensor_info info;
	unsigned long long address, capacity;
	struct ckptfs_request request;
	struct ckptfs_error err;
	struct load *load;
	Py_ssize_t tensor;
	PyObject *owner;
	int dtype, cuda;

	if (!PyArg_ParseTuple(args, "O&nO&O&OKKO&ip", to_load, &load, &tensor, to_dims, &start,
			      to_dims, &size, &owner, &address, &capacity, to_dims, &strides,
			      &dtype, &cuda) ||
	    PyList_Append(load->owners, owner) < 0)
		return NULL;
	if (ckptfs_tensor_info(load->ckpt, (size_t)tensor, &info) < 0 || !fits(&start, info.ndim) ||
	    !fits(&size, info.ndim) || !fits(&strides, info.ndim))
		return PyErr_Format(PyExc_ValueError, "the box does not fit tensor %zd", tensor);
	request = (struct ckptfs_request){
		.tensor = (size_t)tensor,
		.start = start.terms,
		.size = size.terms,
		.data = (void *)(uintptr_t)address,
		.capacity = capacity,
		.strides = strides.terms,
		.dtype = (enum ckptfs_dtype)dtype,
		.memory = cuda ? CKPTFS_MEMORY_CUDA : CKPTFS_MEMORY_HOST,
	};
	return none_or_error(ckptfs_load_add(load->load, &request, 1, &err), &err);
}

/* `start` is None for a whole tensor. False if the request is not added, maybe with an exception.
 */
static bool add_dense(struct load *load, PyObject *index, PyObject *start, PyObject *tensor,
		      PyObject *devices)
{
	struct dense dense;
	AUTO_DECREF PyObject *storage = dense_hold(tensor, &dense);
	AUTO_DECREF PyObject *device = NULL;
	struct dims corner, size = { 0 };
	struct ckptfs_tensor_info info;
	struct ckptfs_request request;
	struct ckptfs_error err;

	if (!storage || !to_dims(start, &corner) || (corner.terms && !shape_of(tensor, &size)))
		return false;
	request = (struct ckptfs_request){
		.tensor = PyLong_AsSize_t(index),
		.start = corner.terms,
		.size = size.terms,
		.data = as_pointer(dense.address),
		.capacity = dense.capacity,
		.dtype = dense.dtype,
		.memory = dense.device < 0 ? CKPTFS_MEMORY_HOST : CKPTFS_MEMORY_CUDA,
	};
	if (ckptfs_tensor_info(load->ckpt, request.tensor, &info) < 0 ||
	    !fits(&corner, info.ndim) || !fits(&size, info.ndim))
		return false;
	if (dense.device >= 0 &&
	    (!(device = PyLong_FromLong(dense.device)) || PySet_Add(devices, device) < 0))
		return false;
	return PyList_Append(load->owners, storage) == 0 &&
	       ckptfs_load_add(load->load, &request, 1, &err) == 0;
}

struct extent {
	uint64_t begin, end;
};

static int compare_extents(const void *left, const void *right)
{
	const struct extent *a = left, *b = right;

	return COMPARE(a->begin, b->begin);
}

/* Whether it is sure that no two of the load's destinations share a byte. */
static bool lie_apart(const struct ckptfs_load *load)
{
	AUTO_FREE struct extent *extents = calloc(load->targets.count + 1, sizeof(*extents));
	size_t count = 0;

	if (!extents)
		return false;
	for (size_t i = 0; i < load->targets.count; i++) {
		const struct target *target = &load->targets.items[i];
		uint64_t address = target->request.address;

		if (target->size.reach)
			extents[count++] = (struct extent){ address, address + target->size.reach };
	}
	qsort(extents, count, sizeof(*extents), compare_extents);
	for (size_t i = 1; i < count; i++)
		if (extents[i].begin < extents[i - 1].end)
			return false;
	return true;
}

static PyObject *load_add_dense(PyObject *Py_UNUSED(module), PyObject *args)
{
	AUTO_DECREF PyObject *devices = PySet_New(NULL);
	PyObject *indexes, *starts, *tensors;
	struct load *load;
	bool added = true;
	size_t before;

	if (!devices || !PyArg_ParseTuple(args, "O&O!O!O!", to_load, &load, &PyList_Type, &indexes,
					  &PyList_Type, &starts, &PyList_Type, &tensors))
		return NULL;
	before = load->load->targets.count;
	for (Py_ssize_t i = 0; added && i < PyList_Size(tensors); i++) {
		PyObject *index = PyList_GetItem(indexes, i), *start = PyList_GetItem(starts, i);

		added = index && start &&
			add_dense(load, index, start, PyList_GetItem(tensors, i), devices);
	}
	if (added && lie_apart(load->load))
		return TAKE(devices);
	load->load->targets.count = before;
	return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *load_after_stream(PyObject *Py_UNUSED(module), PyObject *args)
{
	unsigned long long stream;
	struct ckptfs_error err;
	struct load *load;
	int device;

	if (!PyArg_ParseTuple(args, "O&iK", to_load, &load, &device, &stream))
		return NULL;
	return none_or_error(
		ckptfs_load_after_stream(load->load, device, (void *)(uintptr_t)stream, &err),
		&err);
}

static void free_marks(PyObject *capsule)
{
	struct ckptfs_marks *marks = PyCapsule_GetPointer(capsule, MARKS_CAPSULE);
	PyThreadState *state = PyEval_SaveThread();

	ckptfs_marks_free(marks);
	PyEval_RestoreThread(state);
}

static PyObject *marks_new(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
	struct ckptfs_marks *marks;
	struct ckptfs_error err;
	PyObject *capsule;

	if (ckptfs_marks_new(&marks, &err) < 0)
		return raise_error(&err);
	capsule = PyCapsule_New(marks, MARKS_CAPSULE, free_marks);
	if (!capsule)
		ckptfs_marks_free(marks);
	return capsule;
}

static PyObject *load_mark(PyObject *Py_UNUSED(module), PyObject *args)
{
	struct ckptfs_marks *marks;
	int follows, only_checks;
	struct ckptfs_error err;
	struct load *load;
	PyObject *capsule;

	if (!PyArg_ParseTuple(args, "O&Opp", to_load, &load, &capsule, &follows, &only_checks) ||
	    !(marks = PyCapsule_GetPointer(capsule, MARKS_CAPSULE)) ||
	    PyList_Append(load->owners, capsule) < 0)
		return NULL;
	if ((follows ? ckptfs_load_since : ckptfs_load_mark)(load->load, marks, &err) < 0)
		return raise_error(&err);
	load->load->only_checks = only_checks;
	return Py_NewRef(Py_None);
}

static PyObject *load_start(PyObject *Py_UNUSED(module), PyObject *args)
{
	struct ckptfs_error err;
	struct load *load;
	int more;

	if (!PyArg_ParseTuple(args, "O&p", to_load, &load, &more))
		return NULL;
	if (more)
		ckptfs_load_expect_more(load->load);
	return none_or_error(WITHOUT_GIL(ckptfs_load_start(load->load, &err)), &err);
}

static PyObject *load_wait(PyObject *Py_UNUSED(module), PyObject *args)
{
	const struct ckptfs_load_report *report;
	struct ckptfs_error err;
	struct load *load;
	PyObject *progress;

	if (!PyArg_ParseTuple(args, "O&O", to_load, &load, &progress))
		return NULL;
	if (WITHOUT_GIL(ckptfs_load_wait(load->load, report_progress, progress, &err)) < 0 ||
	    PyErr_Occurred())
		return raise_error(&err);
	report = ckptfs_load_report(load->load);
	return Py_BuildValue("KKKKdss", (unsigned long long)report->bytes,
			     (unsigned long long)report->disk_bytes,
			     (unsigned long long)report->page_cache_bytes,
			     (unsigned long long)report->cache_bytes, report->seconds, report->way,
			     report->fallback);
}

/* Of a started load: whether waiting for it would return at once. */
static PyObject *load_done(PyObject *Py_UNUSED(module), PyObject *capsule)
{
	struct load *load;

	return to_load(capsule, &load) ? PyBool_FromLong(task_has_ended(&load->load->task)) : NULL;
}

static PyObject *load_stop(PyObject *Py_UNUSED(module), PyObject *capsule)
{
	struct load *load;

	if (!to_load(capsule, &load))
		return NULL;
	ckptfs_load_cancel(load->load);
	(void)WITHOUT_GIL(ckptfs_load_wait(load->load, NULL, NULL, NULL));
	return Py_NewRef(Py_None);
}

static PyObject *buffer_address(PyObject *Py_UNUSED(module), PyObject *memoryview)
{
	PyObject *address;
	Py_buffer view;

	if (PyObject_GetBuffer(memoryview, &view, PyBUF_WRITABLE) < 0)
		return NULL;
	address = PyLong_FromVoidPtr(view.buf);
	PyBuffer_Release(&view);
	return address;
}

/* Filling fresh memory is mostly page faults, and huge pages take 512 times fewer. */
static PyObject *prefer_huge_pages(PyObject *Py_UNUSED(module), PyObject *args)
{
	unsigned long long address, size;
	uint64_t first, end;

	if (!PyArg_ParseTuple(args, "KK", &address, &size))
		return NULL;
	first = round_up(address, HUGE_PAGE);
	end = round_down(address + size, HUGE_PAGE);
	if (first < end)
		madvise((void *)(uintptr_t)first, end - first, MADV_HUGEPAGE);
	return Py_NewRef(Py_None);
}

PyMethodDef load_functions[] = {
	{ "load_new", load_new, METH_O, NULL },
	{ "load_add", load_add, METH_VARARGS, NULL },
	{ "load_add_dense", load_add_dense, METH_VARARGS, NULL },
	{ "load_after_stream", load_after_stream, METH_VARARGS, NULL },
	{ "marks_new", marks_new, METH_NOARGS, NULL },
	{ "load_mark", load_mark, METH_VARARGS, NULL },
	{ "load_start", load_start, METH_VARARGS, NULL },
	{ "load_wait", load_wait, METH_VARARGS, NULL },
	{ "load_done", load_done, METH_O, NULL },
	{ "load_stop", load_stop, METH_O, NULL },
	{ "buffer_address", buffer_address, METH_O, NULL },
	{ "prefer_huge_pages", prefer_huge_pages, METH_VARARGS, NULL },
	{ 0 },
};
