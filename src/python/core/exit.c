/* A status for a process that Python would end as a success. No hook of Python's can set one. */
#include "core.h"

#include <stdio.h>

static pid_t failing; /* the process that is to fail, which its forked children are not */

static void fail(int status, void *Py_UNUSED(arg))
{
	if (status || failing != getpid())
		return;
	fflush(NULL);
	_exit(EXIT_FAILURE);
}

bool watch_exit(void)
{
	return on_exit(fail, NULL) == 0 || PyErr_NoMemory();
}

static PyObject *fail_at_exit(PyObject *Py_UNUSED(module), PyObject *whether)
{
	failing = whether == Py_True ? getpid() : 0;
	Py_RETURN_NONE;
}

PyMethodDef exit_functions[] = {
	{ "fail_at_exit", fail_at_exit, METH_O, NULL },
	{ 0 },
};
