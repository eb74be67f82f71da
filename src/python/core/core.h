/*
 * ckptfs._core: ckptfs.h for the Python package beside it, which alone may call it. Checkpoints
 * and loads are capsules, freed with their last reference. _core.pyi has the signatures.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <ckptfs/ckptfs.h>

#include "base/options.h"
#include "base/util.h"
#include "plan/copy.h"

#define CHECKPOINT_CAPSULE "ckptfs.checkpoint"

extern PyMethodDef checkpoint_functions[], key_functions[], load_functions[], write_functions[];
extern PyMethodDef regions_functions[], saving_functions[], step_functions[], views_functions[];
extern PyMethodDef dense_functions[], exit_functions[];
extern PyType_Spec mapping_spec, mode_spec;

DEFINE_CLEANUP(PyObject, Py_DecRef)
#define AUTO_DECREF CLEANUP(Py_DecRefp)

/* Makes a call while other threads run, and yields its result. */
#define WITHOUT_GIL(call)                                    \
	({                                                   \
		PyThreadState *state_ = PyEval_SaveThread(); \
		int result_ = (call);                        \
		PyEval_RestoreThread(state_);                \
		result_;                                     \
	})

/* Raises the library's error, unless a callback has raised one already. Returns NULL. */
PyObject *raise_error(const struct ckptfs_error *err);
/* None, or NULL with an exception. */
PyObject *none_or_error(int rc, const struct ckptfs_error *err);

/* Takes the writer over and starts it. Returns its capsule, which keeps `needs` alive. */
PyObject *start_writing(struct ckptfs_writer **writer, PyObject *staging, PyObject *needs);

/* Makes fail_at_exit() work. False with an exception. */
bool watch_exit(void);

/* Names are bytes to the library. Those that are not UTF-8 survive as surrogates. */
PyObject *name_to_str(const char *name, size_t len);

/* One number per dimension. `terms` is NULL for None. */
struct dims {
	const int64_t *terms;
	int count;
	int64_t room[CKPTFS_MAX_DIMS];
};

PyObject *dims_to_tuple(int count, const int64_t *terms);
/* Takes strides in items. False with an exception. */
bool dims_to_copy(struct copy *copy, const struct dims *shape, const struct dims *from,
		  const struct dims *to, uint64_t item_size);

/* Of a tensor of PyTorch's own classes whose memory is its elements, in row-major order. */
struct dense {
	uint64_t address, capacity; /* the bytes from there to the end of its storage */
	enum ckptfs_dtype dtype;
	int device; /* -1 for the host */
};

bool dense_init(void);
/* The storage, as _arrays.hold() gives it. NULL for any other tensor, or with an exception. */
PyObject *dense_hold(PyObject *tensor, struct dense *out);
/* False if it has too many dimensions, or with an exception. */
bool shape_of(PyObject *tensor, struct dims *dims);

/* Converters for "O&": to a struct dims, a struct ckptfs *, and options that the caller frees. */
int to_dims(PyObject *object, void *out);
int to_checkpoint(PyObject *object, void *out);
int to_options(PyObject *pairs, void *out);

/*
 * A ckptfs_progress_fn for a thread that has released the GIL. It runs signal handlers, then
 * `callable` unless that is None, and cancels the work if either raises.
 */
int report_progress(void *callable, uint64_t done, uint64_t total);
