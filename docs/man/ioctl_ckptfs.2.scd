ioctl_ckptfs(2)

# NAME

ioctl_ckptfs - load tensors from a ckptfs mount into CUDA memory

# SYNOPSIS

*#include <ckptfs/ioctl.h>*

*int ioctl(int* _fd_*, unsigned long* _operation_*, void* \*_argument_*);*

# DESCRIPTION

A mount's daemon uploads straight into the caller's GPU memory, and a load blocks until its bytes
are there. The header defines each operation's argument, rules and errors. *libckptfs*(3) makes
these calls for you, and also serves host memory and the allocators that CUDA cannot share.

## On a file under tensors/ or chunks/

*CKPTFS_IOC_LOAD*, *CKPTFS_IOC_EXPLAIN*
	Upload a range of the file's bytes, or ask why the last read failed.

## On a checkpoint's directory

*CKPTFS_IOC_ADD*, *CKPTFS_IOC_RUN*
	Collect requests for slices of any tensors, then run them as one plan. With
	*CKPTFS_IOC_EVERY_OTHER*(_d_), a slice takes every other index of dimension _d_.

*CKPTFS_IOC_WARM*, *CKPTFS_IOC_EVICT*
	Hold the checkpoint in the daemon's cache, or drop it.

## On any handle

*CKPTFS_IOC_PROGRESS*, *CKPTFS_IOC_CANCEL*
	From another thread, watch or cancel the handle's running call.

*CKPTFS_IOC_VERSION*, *CKPTFS_IOC_STATUS*
	Get the ABI's version and whether the daemon will upload for this caller, or its counters.

# RETURN VALUE

0 on success. Otherwise -1, with _errno_ set and a message in the argument's _result_. Besides the
errors in the header, *EINVAL* means that a request is out of range, and *EBADMSG* that the
checkpoint is damaged.

# SEE ALSO

*ckptfs*(1), *libckptfs*(3), and _examples/ioctl_load.c_ in the source.
