libckptfs(3)

# NAME

libckptfs - load slices of model checkpoints into host or CUDA memory

# SYNOPSIS

*#include <ckptfs/ckptfs.h>*

cc prog.c $(pkg-config --cflags --libs ckptfs)

# DESCRIPTION

A path may be plain or lie in a ckptfs mount. In a mount, the daemon reads and uploads. Elsewhere,
or where the daemon cannot reach the GPU, the calling process does. The CUDA driver is loaded at
run time, when a load first needs it. The header gives each function's exact contract.

## Checkpoints

*ckptfs_open*(), *ckptfs_close*(), *ckptfs_format*()
	Open a checkpoint of any supported format. Threads may share the handle.

*ckptfs_options_new*(), *ckptfs_options_set*(), *ckptfs_options_free*()
	Set the shared options of *ckptfs*(1), by name and as text.

*ckptfs_tensor_count*(), *ckptfs_tensor_find*(), *ckptfs_tensor_info*(), *ckptfs_tensor_chunk*()
	List and describe tensors, and the chunks that they are stored in.

*ckptfs_tensor_open*()
	Open a tensor's file in a mount, which processes can map to share one copy.

*ckptfs_value_count*(), *ckptfs_value_name*(), *ckptfs_value_find*(), *ckptfs_value_read*()
	List and read the entries that are not tensors.

## Loads

*ckptfs_load_new*(), *ckptfs_load_add*(), *ckptfs_load_free*()
	Collect requests. Each names a box of a tensor and a destination, and may give strides and
	a dtype to cast to. A load's requests run as one plan, so add them all before running it.

*ckptfs_load_run*(), *ckptfs_load_start*(), *ckptfs_load_wait*(), *ckptfs_load_cancel*()
	Run the load, at once or in the background. Once it has been waited for, nothing writes to
	the destinations. After a failure their contents are undefined.

*ckptfs_load_after_stream*()
	Order the load after one CUDA stream. By default it waits for the whole device.

*ckptfs_load_expect_more*()
	Say that more loads follow, so that a daemon keeps its GPU context for a few seconds.

*ckptfs_load_report*()
	Tell the time taken, where the bytes were found, and the way that they travelled.

## Writing packs

*ckptfs_writer_new*(), *ckptfs_writer_add_tensor*(), *ckptfs_writer_add_value*(), *ckptfs_writer_finish*(), *ckptfs_writer_free*()
	Write a pack from host or device memory. It gets its name only when complete and synced.

*ckptfs_writer_new_part*(), *ckptfs_commit*()
	Write a pack for each rank into a folder, then make them its checkpoint together.

## Helpers

*ckptfs_shard*()
	Cut a dimension as DTensor's Shard does.

*ckptfs_dtype_name*(), *ckptfs_dtype_parse*(), *ckptfs_dtype_bits*(), *ckptfs_version*()
	Name and measure dtypes, and give the library's version.

# RETURN VALUE

A function that can fail returns a negative errno. It describes the failure in its last argument,
a _struct ckptfs_error_, unless that is NULL. The library never prints and never exits.

# ERRORS

*ENODATA*
	The path holds no checkpoint.

*EINPROGRESS*
	The checkpoint's writer has not finished.

*EBADMSG*, *ENOTSUP*, *EFBIG*
	The checkpoint is damaged, uses something unsupported, or is past a documented limit.

*ESTALE*
	The checkpoint changed after it was opened. Open it again.

*EINVAL*
	A request or an option is wrong.

*ECANCELED*
	The caller cancelled.

*ENODEV*
	There is no usable GPU.

# EXAMPLE

```
struct ckptfs_error error;
struct ckptfs *ckpt;
struct ckptfs_load *load;

if (ckptfs_open("/data/llama", NULL, &ckpt, &error))
	errx(1, "%s", error.message);

int64_t tensor = ckptfs_tensor_find(ckpt, "lm_head.weight", 14);

if (tensor < 0)
	errx(1, "there is no lm_head.weight");

struct ckptfs_request request = {
	.tensor = tensor,
	.data = device_buffer,
	.capacity = buffer_size,
	.memory = CKPTFS_MEMORY_CUDA,
};

if (ckptfs_load_new(ckpt, &load, &error) ||
    ckptfs_load_add(load, &request, 1, &error) ||
    ckptfs_load_run(load, &error))
	errx(1, "%s", error.message);
ckptfs_load_free(load);
ckptfs_close(ckpt);
```

# SEE ALSO

*ckptfs*(1), *ioctl_ckptfs*(2)
