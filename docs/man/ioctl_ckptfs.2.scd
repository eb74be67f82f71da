ioctl_ckptfs(2)

# NAME

ioctl_ckptfs - load tensors from a ckptfs mount into CUDA memory

# SYNOPSIS

*#include <ckptfs/ioctl.h>*

*int ioctl(int* _fd_*, unsigned long* _operation_*, void* \*_argument_*);*

# DESCRIPTION

The daemon of a ckptfs mount uploads straight into the caller's GPU memory. The header stands
alone, and defines each argument. *libckptfs*(3) makes these calls for you, and also serves host
memory and the allocators that CUDA cannot share.

A destination is a _struct ckptfs_ioc_buffer_: a handle from *cuIpcGetMemHandle*(), the device's
UUID, and an offset from the base of the allocation. Synchronise the streams that use it first.
Zero each argument before filling it in.

## On a file under tensors/ or chunks/

*CKPTFS_IOC_LOAD*
	Upload a range of the file's bytes.

*CKPTFS_IOC_EXPLAIN*
	Fail with the errno and the message of the handle's last failed read, if it had one.

## On a checkpoint's directory

*CKPTFS_IOC_ADD*
	Append up to *CKPTFS_IOC_BATCH* requests to the open handle's list, all or none. Each has a
	tensor's id from _manifest.json_, a box and a destination, and may have strides and a dtype.

*CKPTFS_IOC_RUN*
	Run the list as one plan. The list is then empty, except after *EINTR*.

*CKPTFS_IOC_WARM*, *CKPTFS_IOC_EVICT*
	Hold the checkpoint in the daemon's cache, or drop it. Only the mount's owner may.

## From another thread, on the same handle

*CKPTFS_IOC_PROGRESS*
	Get the bytes done and the total of the running call.

*CKPTFS_IOC_CANCEL*
	Make the running call fail with *ECANCELED*.

## On any handle

*CKPTFS_IOC_VERSION*
	Get the ABI's version, and whether the daemon will try uploads for this caller.

*CKPTFS_IOC_STATUS*
	Get the cache's size and the daemon's counters.

# RETURN VALUE

0 on success. Otherwise -1, with _errno_ set, and with a message and the index of the request at
fault in the argument's _result_, if it has one.

A load blocks until its bytes are on the device. Once it has returned, for whatever reason, no copy
is in flight and the daemon has closed its imports, so the memory may be freed. After a failure its
contents are undefined. With the flag *CKPTFS_IOC_RELEASE_GPU*, the daemon also gives back its own
GPU memory first, unless another load is running or the mount has *keep_gpu*.

# ERRORS

*EINTR*
	A signal cancelled the call, which can be made again.

*EINVAL*
	A request is out of range, or a flag or a reserved field is unknown.

*EDQUOT*
	The caller has too many requests queued or loads running.

*ENODEV*
	The daemon cannot upload to that buffer. Read the file and upload it yourself.

*ENOSPC*
	The checkpoint to warm does not fit in the cache.

*ESTALE*
	The checkpoint changed after the handle was opened.

*EBADMSG*
	The checkpoint is damaged.

# SEE ALSO

*ckptfs*(1), *libckptfs*(3), *mount.ckptfs*(8), and _examples/ioctl_load.c_ in the source.
