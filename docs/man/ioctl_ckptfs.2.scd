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

Zero an argument before you fill it in. Synchronise the streams that use a buffer before you ask for a
load into it. Once the call has returned, for whatever reason, no copy is in flight.

## On a file under tensors/ or chunks/

*CKPTFS_IOC_LOAD* (struct ckptfs_ioc_load)
	Upload a range of the file's bytes. With the flag *CKPTFS_IOC_RELEASE_GPU*, the daemon gives
	back its GPU memory before it replies, unless another load is running or the mount keeps it.

*CKPTFS_IOC_EXPLAIN* (struct ckptfs_ioc_result)
	Fail with the errno and the message of the handle's last failed read, if it had one.

## On a checkpoint's directory

*CKPTFS_IOC_ADD* (struct ckptfs_ioc_add)
	Append up to *CKPTFS_IOC_BATCH* requests for slices of any tensors to the handle's list, all of
	them or none. With *CKPTFS_IOC_STRIDED*, a request gives the strides of its destination. With
	*CKPTFS_IOC_EVERY_OTHER*(_d_), it takes every other index of dimension _d_.

*CKPTFS_IOC_RUN* (struct ckptfs_ioc_run)
	Run the list as one plan. It takes the same flag as a load of a file.

*CKPTFS_IOC_SOURCE* (struct ckptfs_ioc_source)
	Get the path of the checkpoint's source, if the caller would load it faster from there. That is
	so while the page cache holds all of its weights, the daemon holds none and has no GPU at hand,
	and the mount shows the tensors as they are stored. Otherwise the path is empty.

*CKPTFS_IOC_WARM* (struct ckptfs_ioc_run)
	Hold the checkpoint in the daemon's cache. Only the mount's owner may do this.

*CKPTFS_IOC_EVICT* (struct ckptfs_ioc_run)
	Drop it from that cache and from the kernel's. This too is for the mount's owner.

## On any handle

*CKPTFS_IOC_VERSION* (struct ckptfs_ioc_version)
	Get the ABI's version, and whether the daemon will upload for this caller.

*CKPTFS_IOC_STATUS* (struct ckptfs_ioc_status)
	Get the daemon's counters, and how much of the handle's checkpoint it has cached.

*CKPTFS_IOC_PROGRESS* (struct ckptfs_ioc_progress)
	From another thread, ask how far the handle's running call has come.

*CKPTFS_IOC_CANCEL*
	From another thread, make that call fail with *ECANCELED*.

# RETURN VALUE

A call returns 0 on success. Otherwise it returns -1 and sets _errno_, and an argument that has a
_result_ holds a message there.

# ERRORS

*EINVAL*
	A request is out of range, a flag is unknown, or a reserved field is not zero.

*EBADMSG*
	The checkpoint is damaged.

*ESTALE*
	The checkpoint changed after the handle was opened.

*ENODEV*
	The daemon cannot upload to that buffer. Read the file, and upload it yourself.

*EINTR*
	A signal cancelled the call, which can be made again.

*EBUSY*
	Another call is adding to the handle's list, or running it.

*EDQUOT*
	The user has too many requests queued or loads running.

*ENOSPC*
	The checkpoint that was to be held does not fit in the cache.

# SEE ALSO

*ckptfs*(1), *libckptfs*(3), and _examples/ioctl_load.c_ in the source.
