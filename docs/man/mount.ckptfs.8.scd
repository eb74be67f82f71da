mount.ckptfs(8)

# NAME

mount.ckptfs - mount model checkpoints through mount(8) and fstab

# SYNOPSIS

*mount -t ckptfs* [*-o* _options_] _source_ _dir_

*mount.ckptfs* _source_ _dir_ [*-sfnv*] [*-N* _namespace_] [*-o* _options_]

# DESCRIPTION

Shows a checkpoint, or a tree of them, as files under _dir_, and returns once the mount works. The
mount is always *ro*, *nosuid* and *nodev*. Its daemon logs to syslog, and unmounts on SIGTERM.

*-s* ignores unknown options, *-f* only checks the options, *-v* says what was mounted, *-N* mounts
in another mount namespace (a path or a process id), and *-n* has no effect.

*mount*(8) looks for this helper only in _/sbin_. Link it there if it was installed elsewhere.

*mount*(8) resolves a _source_ that is a symlink. Where that is a file, as in the Hugging Face
cache, name its folder or give *assets*, since the assets lie beside the link.

# MOUNT OPTIONS

The shared options of *ckptfs*(1) are written as _key_=_value_. Put a value that holds a comma in
double quotes. The others are:

*allow_other*
	Let in other users, who can read what they could read in the source. By default only the
	mounting user gets in.

*run_as*=_user_, *run_as*=_uid_:_gid_
	Drop root after mounting. A daemon that runs as root does not upload to GPUs for other
	users, whose processes then read from the mount and upload by themselves.

*keep_gpu*
	Keep the daemon's CUDA context between loads. They start sooner, and the context goes on
	using some of the GPU's memory.

*auto_unmount*
	Unmount if the daemon dies.

*nofail*
	Succeed without mounting if _source_ does not exist.

*noexec* works as for any mount, and *remount* is refused. The other options that *mount*(8) takes
for every filesystem, such as *relatime*, have no effect.

# EXIT STATUS

0 on success, 1 for wrong usage, 2 for a system error, and 32 if the mount failed.

# EXAMPLES

A line for _/etc/fstab_ that mounts on first use (automounting has not been tested):

	/data/checkpoints /mnt/checkpoints ckptfs allow_other,cache=64G,x-systemd.automount 0 0

The systemd unit *ckptfs@*_name_ mounts what _/etc/ckptfs/name.conf_ describes:

	SOURCE=/data/checkpoints++
MOUNTPOINT=/mnt/checkpoints++
OPTIONS=allow_other

# SEE ALSO

*ckptfs*(1), *mount*(8), *fstab*(5), *systemd.mount*(5)
