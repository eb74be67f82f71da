ckptfs(1)

# NAME

ckptfs - show model checkpoints as files, and load them into GPU memory

# SYNOPSIS

*ckptfs* _command_ [_options_] _operands_

*ckptfs* [_command_] *--help*

*ckptfs --version*

# DESCRIPTION

A _source_ is a PyTorch distributed checkpoint, a safetensors, torch.save or DeepSpeed checkpoint,
or a pack. It may lie on a plain path, in a mount, or at an _s3://_, _https://_ or _hf://_ URL.
For *mount*, *ls*, *stats* and *verify* it may also be a folder of checkpoints, such as a training
run. *pack* and *export* can write to _s3://_ too. No command runs code from a checkpoint.

A _size_ is written as 4096, 512K or 1.5G. In a _glob_, a star also matches dots.

# COMMANDS

## mount SOURCE DIR

Shows the source as read-only files under _dir_, and returns once the mount works.

*-o*, *--options* _list_
	Take the mount options of *mount.ckptfs*(8), with commas between them.

*-f*, *--foreground*
	Stay in the foreground, and log to standard error.

*-s*, *--sloppy*
	Ignore unknown mount options.

*--dry-run*
	Only check the options.

*--keep_gpu*, *--allow_other*
	These are the mount options of the same names.

## umount DIR

Undoes a mount, even if its daemon has died.

## ls SOURCE

Lists a checkpoint's tensors and short values, or the steps of a run. It reads no tensor data.

*-a*, *--all*
	Do not fold repeated layers into one row, as is done on a terminal.

*--json*
	Print JSON, which for a checkpoint is its manifest.

## cat SOURCE FQN [BOX]

Prints a tensor's bytes, row-major and little-endian, or a value's text. A _box_ picks a slice, with
a term for each dimension: 0:1024,512: is two ranges, and :,1of4 is the second quarter of the columns.

## stats SOURCE

Shows each tensor's range and spread, and names the chunks and files that hold NaN or Inf. For a run,
it gives each step a row, with the norm of its weights and their distance from the step before.

*--json*
	Print JSON.

## diff A B

Compares two checkpoints by value, whatever their formats and shardings, and lists the differences,
worst first. Elements match if |a - b| <= atol + rtol \* |b|, or if both are NaN.

*--atol* _x_, *--rtol* _x_
	Set the absolute and the relative tolerance. Both are 0 by default.

*--select-a* _glob_, *--exclude-a* _glob_, *--strip-a* _prefix_
	These are the shared options of those names, for _a_ alone.

*--select-b* _glob_, *--exclude-b* _glob_, *--strip-b* _prefix_
	These are the same for _b_.

*--json*
	Print JSON.

## export SOURCE DIR

Writes a Hugging Face model folder: safetensors shards, their index, and the model's config and
tokenizer. _dir_ must be new or empty, and appears only when it is complete. Standard error tells
which of the model's other files were taken, and which were left.

*--format* safetensors|dcp
	With *dcp*, write a PyTorch distributed checkpoint instead. It has every tensor and value,
	and no recipe applies unless you name one.

## pack SOURCE FILE

Writes the tensors, the values and the model's other files as one checksummed pack. _file_ appears
only when it is complete and synced.

*--compress*
	Compress the pack without loss.

*--base* _base_
	Write a delta, which is compressed and stores only what differs from the checkpoint _base_.
	It needs _base_ to be read, and finds it by a relative path. Packing a delta without this
	flag makes a pack that stands alone.

*--ways* _n_, *--split* _glob_=_dim_
	Tile the matching tensors along dimension _dim_ for _n_ ranks. *--split* can be repeated, and
	the first match counts. Any other split still loads.

## verify SOURCE

Reads everything, and checks the structure, that chunks cover their tensors, every checksum, and that
no numbered file or file of a Trainer's step is missing. It names each damaged tensor and its file,
and says what it could not check and what it skipped.

## load SOURCE

Loads the tensors, reports the time and the way that they took, and frees them again.

*--device* cpu|cuda:_n_
	Load into this memory. The default is the first GPU, or host memory if there is none.

*--rank* _k_, *--ways* _n_, *--split* _glob_=_dim_
	Load only the part of rank _k_, counting from 0, with the tensors cut as for *pack*.

## warm PATH

In a mount, holds each checkpoint under _path_ in the daemon's cache until it is evicted or replaced.
On a plain path, reads each into the page cache.

## evict PATH

Drops each checkpoint under _path_ from the mount's caches or, on a plain path, from the page cache.

## status PATH

Shows how much of each checkpoint under _path_ is in memory, and a mount's counters.

*--json*
	Print JSON.

## bench PATH...

Measures cold reads and synced writes. A file is only read. In a folder, a temporary file is written
and removed. Several paths run at once. A _list_ has commas between its values, and every combination
of settings is tried.

*--read*, *--write*
	Measure only reading, or only writing.

*--size* _size_
	Move this many bytes for each path. The default is 1G.

*--loops* _n_
	Run each test this often, and take the median. The default is 3.

*--validate*
	Compare memory with the file after each test.

*--device* _list_
	Use cpu or cuda:_n_, for all the paths or for each in turn.

*--io* _list_, *--block_size* _list_, *--queue_depth* _list_, *--threads* _list_
	Try these values of the shared options. Here the default mode is direct.

*--overlap* _list_
	With no, each round of requests ends before the next begins. The default is yes.

*--tune*, *--budget* _seconds_
	Search for the settings that read fastest, for 30 seconds by default.

*--json*
	Print JSON.

# SHARED OPTIONS

## What to take

These apply to *mount*, *ls*, *cat*, *stats*, *diff*, *export*, *pack* and *load*.

*--select* _glob_, *--exclude* _glob_
	Take, or leave out, the entries whose stored names match. Both can be repeated.

*--strip* _prefix_
	Then remove a prefix from the names. This can be repeated.

*--rename* _pattern_=_replacement_
	Then replace each match of a POSIX extended regular expression, in which \\1 is the first
	group. This can be repeated.

*--recipe* auto|none|torchtitan|megatron|lightning|accelerate|deepspeed|ddp
	Then show that trainer's checkpoint as the Hugging Face model. The default is auto for
	*export* and for a mount's _safetensors_ folder, and none elsewhere.

*--dtype* F64|F32|F16|BF16, *--keep* _glob_
	Cast the tensors of these four types to one of them, except those kept, scalars and
	quantization scales. *export* and *pack* fail if a finite value would become infinite.

*--assets* _dir_
	Take the model's config, tokenizer, templates and code from this folder. A file that
	fewer users may read than the weights is never taken.

## How to read

These apply to *mount*, *cat*, *stats*, *diff*, *export*, *pack*, *verify* and *load*.

*--io* auto|direct|buffered|gds
	Read with O_DIRECT, through the page cache, or with GPUDirect Storage. The default, auto,
	takes from the page cache what is there, and chooses for the rest.

*--threads* _n_
	Let this many threads wait for storage. The default is 16, and more for a URL.

*--block_size* _size_, *--queue_depth* _n_
	Set the largest direct request, and how many a thread submits together. The defaults are 1M
	and 16.

*--cache* _size_
	Keep what was read in this much memory. A mount's default is a quarter of what is available.

*--cache_dir* _dir_, *--cache_dir_size* _size_
	Keep what was read from a URL in this folder, up to this size, for every process of the user.

# ENVIRONMENT

*AWS_PROFILE*, *AWS_REGION*, *AWS_ENDPOINT_URL*, *AWS_ACCESS_KEY_ID*, *AWS_SECRET_ACCESS_KEY*
	These and others tell how to reach an _s3://_ URL, as they do for Amazon's own tools.

*HF_TOKEN*, *HF_ENDPOINT*, *HF_HOME*, *HF_HUB_OFFLINE*
	These and others do so for an _hf://_ URL. _remote.md_ has both lists in full.

*NO_COLOR*
	If this is not empty, tables have no colour.

# EXIT STATUS

The status is 0 on success and 2 on trouble. It is 1 if *stats* found NaN or Inf, *diff* found a
difference, or *verify* found damage.

# EXAMPLES

Compress a model, and check that nothing was lost:

```
ckptfs pack model model.pack --compress
ckptfs verify model.pack
ckptfs diff model model.pack
```

Use the pack where a program wants a folder of safetensors files:

```
mkdir mnt
ckptfs mount model.pack mnt
ls mnt/safetensors
ckptfs umount mnt
```

# SEE ALSO

*mount.ckptfs*(8), *libckptfs*(3), *ioctl_ckptfs*(2)

The manual is in _share/doc/ckptfs_. Begin with _inspect.md_, and see _commands.md_, _pack.md_,
_mount.md_ and _tuning.md_ for the details.
