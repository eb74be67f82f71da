mount.ckptfs(8)

# NAME

mount.ckptfs - mount model checkpoints through mount(8) and fstab

# SYNOPSIS

*mount -t ckptfs* [*-o* _options_] _source_ _dir_

*mount.ckptfs* _source_ _dir_ [*-sfnv*] [*-N* _namespace_] [*-o* _options_] [*-t* _type_]

# DESCRIPTION

Shows a checkpoint, or a tree of them, as files under _dir_. The mount is always *ro*, *nosuid* and
*nodev*. _production.md_ in _share/doc/ckptfs_ covers fstab, systemd and permissions. The _source_ may
be an _s3://_, _https://_ or _hf://_ URL; see _remote.md_.

*mount*(8) looks for this helper only in _/sbin_. It also resolves a _source_ that is a symlink, so
for a file in the Hugging Face cache, name its folder or give *assets*.

# OPTIONS

*-o* _options_
	Take these mount options, with commas between them.

*-s*
	Ignore unknown mount options.

*-f*
	Only check the options.

*-v*
	Say what was mounted.

*-N* _namespace_
	Mount in another mount namespace, given as a path or a process id.

*-n*, *-t* _type_
	These have no effect.

# MOUNT OPTIONS

The shared options of *ckptfs*(1) are written as _key_=_value_. Put a value that holds a comma in
double quotes. The others are:

*allow_other*
	Let in other users who can read the source.

*run_as*=_user_, *run_as*=_uid_:_gid_
	Give up root after mounting.

*keep_gpu*
	Keep the daemon's CUDA context between loads.

*passthrough*=_size_
	Copy each large file of *safetensors/* into memory when it is opened, and let the kernel read
	it from there. The copies take at most _size_ together. This needs root and Linux 6.9, and does
	not go with *run_as*.

*auto_unmount*
	Unmount if the daemon dies.

*noexec*, *exec*
	These work as for any mount.

*nofail*
	Succeed without mounting if a local _source_ does not exist. *ckptfs mount* ignores this.

*remount* is refused: to change a mount's options, unmount it first. The other options that *mount*(8)
takes for every filesystem, such as *relatime*, have no effect.

# EXIT STATUS

The status is 0 on success, 1 for wrong usage, 2 for a system error, and 32 if the mount failed.

# SEE ALSO

*ckptfs*(1), *mount*(8), *fstab*(5)
