libckptfs(3)

# NAME

libckptfs - load slices of model checkpoints into host or CUDA memory

# SYNOPSIS

*#include <ckptfs/ckptfs.h>*

cc prog.c $(pkg-config --cflags --libs ckptfs)

# DESCRIPTION

The header gives each function's contract and the error codes, and _library.md_ in
_share/doc/ckptfs_ has an example. The CUDA driver is loaded only when a load needs it.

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
	*ckptfs_writer_new*(), *ckptfs_writer_new_part*(), *ckptfs_writer_add_tensor*(),
	*ckptfs_writer_add_value*(), *ckptfs_writer_after_stream*(), *ckptfs_writer_finish*(), *ckptfs_writer_free*(), *ckptfs_new_save_id*(),
	*ckptfs_commit*()

Write it in the background, from a snapshot
	*ckptfs_staging_new*(), *ckptfs_staging_size*(), *ckptfs_staging_free*(),
	*ckptfs_writer_add_steady*(), *ckptfs_writer_start*(), *ckptfs_writer_wait_copied*()

Dtypes and the version
	*ckptfs_dtype_name*(), *ckptfs_dtype_parse*(), *ckptfs_dtype_bits*(), *ckptfs_version*()

# RETURN VALUE

A function that fails returns a negative errno, and describes the failure in its _struct ckptfs_error_.

# SEE ALSO

*ckptfs*(1), *ioctl_ckptfs*(2)
