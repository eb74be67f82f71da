libckptfs(3)

# NAME

libckptfs - load slices of model checkpoints into host or CUDA memory

# SYNOPSIS

*#include <ckptfs/ckptfs.h>*

cc prog.c $(pkg-config --cflags --libs ckptfs)

# DESCRIPTION

The library opens a checkpoint on a plain path, in a mount or at a URL, and loads any slices of its
tensors. It also writes packs. It never prints and never exits, and it loads the CUDA driver only when
it needs it. The header gives each function's contract, and the options are the shared ones of
*ckptfs*(1).

Open a checkpoint
	*ckptfs_open*(), *ckptfs_open_files*(), *ckptfs_close*(), *ckptfs_format*(),
	*ckptfs_options_new*(), *ckptfs_options_set*(), *ckptfs_options_free*()

Look at tensors
	*ckptfs_tensor_count*(), *ckptfs_tensor_find*(), *ckptfs_tensor_info*(),
	*ckptfs_tensor_chunk*(), *ckptfs_tensor_open*()

Read the entries that are not tensors
	*ckptfs_value_count*(), *ckptfs_value_name*(), *ckptfs_value_find*(), *ckptfs_value_read*()

Read the model's config, tokenizer and other files
	*ckptfs_asset_count*(), *ckptfs_asset_name*(), *ckptfs_asset_read*()

Prepare a load
	*ckptfs_load_new*(), *ckptfs_load_add*(), *ckptfs_shard*(), *ckptfs_load_after_stream*(),
	*ckptfs_load_expect_more*()

Run it
	*ckptfs_load_run*(), *ckptfs_load_start*(), *ckptfs_load_wait*(), *ckptfs_load_cancel*(),
	*ckptfs_load_report*(), *ckptfs_load_free*()

Write a delta, and apply one to what an earlier load left
	*ckptfs_writer_set_base*(), *ckptfs_marks_new*(), *ckptfs_marks_free*(), *ckptfs_load_mark*(),
	*ckptfs_load_since*(), *ckptfs_options_defer_base*()

Write a pack
	*ckptfs_writer_new*(), *ckptfs_writer_add_tensor*(), *ckptfs_writer_add_value*(),
	*ckptfs_writer_after_stream*(), *ckptfs_writer_finish*(), *ckptfs_writer_free*()

Write it from several ranks
	*ckptfs_new_save_id*(), *ckptfs_writer_new_part*(), *ckptfs_commit*()

Write it in the background, from a snapshot
	*ckptfs_staging_new*(), *ckptfs_staging_size*(), *ckptfs_staging_free*(),
	*ckptfs_writer_add_steady*(), *ckptfs_writer_start*(), *ckptfs_writer_wait_copied*()

Ask about dtypes and the version
	*ckptfs_dtype_name*(), *ckptfs_dtype_parse*(), *ckptfs_dtype_bits*(), *ckptfs_version*()

# RETURN VALUE

A function that fails returns a negative errno, and describes the failure in its _struct ckptfs_error_.

# ERRORS

*ENODATA*
	The path holds no checkpoint.

*EINPROGRESS*
	The checkpoint's writer has not finished.

*EBADMSG*
	The checkpoint is damaged.

*ENOTSUP*
	It uses something that is not supported.

*EFBIG*
	It is past a documented limit.

*ESTALE*
	It changed after it was opened.

*EINVAL*
	A request or an option is bad.

*ECANCELED*
	The caller cancelled the work.

*ENODEV*
	There is no usable GPU.

# EXAMPLES

This program loads a checkpoint's first tensor into host memory.

```
#include <ckptfs/ckptfs.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	struct ckptfs_tensor_info info;
	struct ckptfs_error error;
	struct ckptfs_load *load;
	struct ckptfs *ckpt;

	if (argc != 2)
		errx(2, "name a checkpoint");
	if (ckptfs_open(argv[1], NULL, &ckpt, &error))
		errx(1, "%s", error.message);
	if (ckptfs_tensor_info(ckpt, 0, &info))
		errx(1, "it has no tensors");

	struct ckptfs_request request = {
		.tensor = 0,
		.data = malloc(info.nbytes),
		.capacity = info.nbytes,
	};

	if (ckptfs_load_new(ckpt, &load, &error) ||
	    ckptfs_load_add(load, &request, 1, &error) ||
	    ckptfs_load_run(load, &error))
		errx(1, "%s", error.message);
	fwrite(request.data, 1, info.nbytes, stdout);
	ckptfs_load_free(load);
	ckptfs_close(ckpt);
	free(request.data);
}
```

# SEE ALSO

*ckptfs*(1), *ioctl_ckptfs*(2), and _library.md_ in _share/doc/ckptfs_.
