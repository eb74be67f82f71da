ckptfs(1)

# NAME

ckptfs - show model checkpoints as files, and load them into GPU memory

# SYNOPSIS

*ckptfs* _command_ [_options_] _operands_

*ckptfs* [_command_] *--help*

*ckptfs --version*

# DESCRIPTION

A _source_ is a PyTorch distributed checkpoint, a safetensors, torch.save or DeepSpeed checkpoint,
or a pack, on a plain path or in a mount. For *mount*, *ls*, *stats* and *verify* it may also be a tree of them.
The path may be an _s3://_, _https://_ or _hf://_ URL, and *pack* and *export* also write to _s3://_.
_remote.md_ tells how credentials are found.

*--help* explains each of a command's flags. The manual in _share/doc/ckptfs_ has examples and
details, starting with _commands.md_ and _mount.md_.

# COMMANDS

*mount* [-f|--foreground] [-o|--options _list_] [-s|--sloppy] [--dry-run] [--keep_gpu] [--allow_other] _source_ _dir_
	Show the source as read-only files. *mount.ckptfs*(8) describes the options.

*umount* _dir_
	Undo a mount, even if its daemon has died.

*ls* [--json] [-a|--all] _source_
	List a checkpoint's tensors and short values, and the steps of a run.

*cat* _source_ _name_ [_box_]
	Print a tensor's bytes or a value's text. A _box_ is a slice, such as 0:1024,512: or :,1of4.

*load* [--device _device_] [--rank _k_ --ways _n_ --split _glob_=_dim_...] _source_
	Load the tensors, report the time and the way taken, and free them.

*stats* [--json] _source_
	Show each tensor's range and spread, and name the chunks that hold NaN or Inf. For a run, give
	each step a row, with the norm of its weights and their distance from the step before.

*diff* [--json] [--atol _x_] [--rtol _x_] _a_ _b_
	Compare two checkpoints by value, and total the elements that differ. --select-a, --exclude-a
	and --strip-a apply to _a_ alone, and --select-b, --exclude-b and --strip-b to _b_.

*export* [--format safetensors|dcp] _source_ _dir_
	Write a Hugging Face model folder, or with *dcp* a PyTorch distributed checkpoint that has
	every tensor and value, by no recipe unless one is named. This and *pack* tell standard error which of the
	model's other files they took and which they left.

*pack* [--compress] [--base _base_] [--ways _n_ --split _glob_=_dim_...] _source_ _file_
	Write a checksummed pack. With *--base* it is a delta, which stores only what differs from
	that checkpoint and finds it by a relative path. Without, a delta is written to stand alone.

*verify* _source_
	Check structure, coverage, checksums, numbered sets of files, and that a Trainer's step can be
	resumed. Say what could not be checked, and what was skipped.

*warm* _path_, *evict* _path_, *status* [--json] _path_
	Fill, empty or describe a mount's cache or, on a plain path, the page cache.

*bench* [--json] [--read] [--write] [--validate] [--size _size_] [--loops _n_] [--device _list_] [--overlap _list_] [--tune [--budget _seconds_]] _path_...
	Measure storage, and find the best settings for it.

# SHARED OPTIONS

*--select* _glob_, *--exclude* _glob_, *--strip* _prefix_
	Choose entries by their stored names, and then remove a prefix.

*--rename* _pattern_=_replacement_
	Then replace each match of a POSIX extended regular expression. \\1 is its first group.

*--recipe* auto|none|_trainer_
	Then show a trainer's checkpoint as the Hugging Face model. The trainers are torchtitan,
	megatron, deepspeed, lightning, accelerate and ddp. The default is auto for *export* and a
	mount's _safetensors_ folder, and none elsewhere.

*--dtype* _name_, *--keep* _glob_
	Cast F64, F32, F16 and BF16 tensors to one of these, except those kept, scalars and
	quantization scales. *export* and *pack* fail if a finite value would become infinite.

*--assets* _dir_
	Take the model's config, tokenizer, templates and code from this folder. A file that
	fewer users may read than the weights is never taken.

*--cache_dir* _dir_, *--cache_dir_size* _size_
	Keep what was read from an _s3://_, _https://_ or _hf://_ URL in this folder, for every
	process of this user. See _remote.md_.

*--io* _mode_, *--block_size* _size_, *--queue_depth* _n_, *--threads* _n_, *--cache* _size_
	Set how storage is read: see _tuning.md_. A size is written as 4096, 512K or 1.5G.

# EXIT STATUS

0 on success and 2 on trouble. 1 means that *stats* found NaN or Inf, *diff* found a difference, or
*verify* found damage.

# SEE ALSO

*mount.ckptfs*(8), *libckptfs*(3), *ioctl_ckptfs*(2)
