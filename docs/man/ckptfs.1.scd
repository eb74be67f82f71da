ckptfs(1)

# NAME

ckptfs - show model checkpoints as files, and load them into GPU memory

# SYNOPSIS

*ckptfs* _command_ [_options_] _operands_

*ckptfs* [_command_] *--help*

*ckptfs --version*

# DESCRIPTION

*ckptfs* reads PyTorch distributed checkpoints (DCP), safetensors, torch.save files and its own
packs. It never runs code from them. A _source_ is such a file or folder, on a plain path or in a
mount. For *mount*, *ls*, *stats* and *verify* it may also be a tree of them.

An _fqn_ is an entry's flattened name. A _box_ is a slice, with a term for each dimension and
commas between them. A term is _start_:_stop_, or KofN for part K, counted from 0, of N.
Missing terms mean the whole.

# COMMANDS

*mount* _source_ _dir_
	Show the source as read-only files, and return once the mount works. *-f*, *--foreground*
	stays and logs to stderr. *-o*, *--options* _list_ gives the options of *mount.ckptfs*(8), of
	which *--keep_gpu* and *--allow_other* are flags too. *-s*, *--sloppy* ignores unknown ones, and
	*--dry-run* only checks them.

*umount* _dir_
	Undo a mount, even if its daemon has died.

*ls* _source_
	List a checkpoint's tensors, or a tree's checkpoints. *-a*, *--all* does not fold repeated
	layers.

*cat* _source_ _fqn_ [_box_]
	Print a tensor's bytes, row-major and little-endian, or a value's text.

*load* _source_
	Load the tensors, report the time and the way taken, and free them. *--device* is *cpu* or
	*cuda:*_n_, and by default the first GPU if there is one. *--rank* _k_ loads one rank's part of
	the split that *--ways* and *--split* describe.

*stats* _source_
	Show each tensor's range and spread, and name the chunks that hold NaN or Inf.

*diff* _a_ _b_
	Compare by value, across formats and shardings, within *--atol* _x_ and *--rtol* _x_.
	*--select-a*, *--exclude-a* and *--strip-a* apply to _a_ alone, and *--select-b*,
	*--exclude-b* and *--strip-b* to _b_.

*export* _source_ _dir_
	Write a Hugging Face model folder.

*pack* _source_ _file_
	Write a checksummed pack. *--compress* is lossless. *--ways* _n_ and *--split* _glob_=_dim_,
	which can be repeated, tile the tensors for the ranks that will read them.

*verify* _source_
	Check structure, coverage, and every checksum that the format has.

*warm* _path_, *evict* _path_, *status* _path_
	Fill, empty or describe a mount's cache or, on a plain path, the page cache.

*bench* _path_...
	Measure storage. A file is only read. In a folder, a temporary file is written and removed.
	*--size*, *--loops*, *--read*, *--write* and *--validate* shape the test. *--device*, *--overlap*
	and the engine's settings take lists to try. *--tune* searches for *--budget* seconds, and
	prints the best settings as mount options.

*ls*, *stats*, *diff*, *status* and *bench* print JSON with *--json*.

# SHARED OPTIONS

These have the same names as mount options, in the library and in Python.

*--select* _glob_, *--exclude* _glob_
	Take, or leave out, the entries whose stored names match. Repeatable. \* crosses dots.

*--strip* _prefix_
	Remove a prefix from names, after selection. Repeatable.

*--dtype* _name_, *--keep* _glob_
	Cast F64, F32, F16 and BF16 tensors to one of these, except those kept.

*--assets* _dir_
	Take the model's config and tokenizer files from this folder.

*--io* auto|direct|buffered|gds
	How to read: as suits the page cache's contents, with O_DIRECT, through the page cache, or
	through GPUDirect Storage.

*--block_size* _size_, *--queue_depth* _n_, *--threads* _n_, *--cache* _size_
	The largest request to storage, the requests in flight for each thread, the number of
	threads, and the memory for keeping what was read. A size is written as 4096, 512K or 1.5G.

# FILES

In a mount, each checkpoint is a directory of these. One that cannot be read holds a file _ERROR_
that says why.

[[ _summary_, _manifest.json_
:[ what it holds, for people and for programs
|  _tensors/FQN_
:  a whole tensor, however it was sharded
|  _chunks/FQN/BOX_
:  the stored chunks; any other box opens by name
|  _values/FQN_, _blobs/FQN_
:  another entry, as text and as stored
|  _npy/FQN.npy_
:  a tensor for numpy.load
|  _stats/FQN_
:  a tensor's statistics
|  _safetensors/_
:  a Hugging Face model folder

# EXIT STATUS

0 on success and 2 on trouble. 1 means that *stats* found NaN or Inf, *diff* found a difference, or
*verify* found damage.

# EXAMPLES

Mount a training run, and read the second quarter of a tensor's rows:

	mkdir mnt && ckptfs mount /data/run mnt++
cat mnt/step-1000/chunks/model.lm_head.weight/1of4 > part

Turn a training checkpoint into a BF16 model:

	ckptfs export /data/run/step-1000 model --assets /data/base-model \\++
--select 'model.\*' --strip model. --dtype BF16

# SEE ALSO

*mount.ckptfs*(8), *libckptfs*(3), *ioctl_ckptfs*(2), and the manual in _share/doc/ckptfs_.
