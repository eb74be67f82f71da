"""Checkpoints to mount, written without ckptfs, and ways to look at a mount."""

import contextlib
import ctypes
import fcntl
import json
import mmap
import os
import signal
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import CKPTFS, run, wait_until

VIEWS = {"summary", "manifest.json", "tensors", "chunks", "values", "blobs", "npy", "stats"}
VIEWS |= {"safetensors"}
INDEX = "model.safetensors.index.json"
DTYPES = {"uint8": "U8", "int16": "I16", "int32": "I32", "int64": "I64", "float32": "F32"}
MIB = 1 << 20


def safetensors_bytes(tensors, metadata=None):
    header, at = {"__metadata__": metadata} if metadata else {}, 0
    for name, array in tensors.items():
        span = [at, at := at + array.nbytes]
        dtype = DTYPES[array.dtype.name]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    return b"".join([struct.pack("<Q", len(text)), text, *(a.tobytes() for a in tensors.values())])


def save(path, **tensors):
    """Writes one safetensors file, in place if it exists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(safetensors_bytes(tensors))
    return path


def publish(path, data):
    """Replaces a file in one step."""
    draft = path.with_name(".draft")
    draft.write_bytes(data)
    draft.rename(path)


def save_shards(folder, **tensors):
    """A file for each tensor, as transformers names them. Returns the index, which is not saved."""
    files = {}
    for number, (name, array) in enumerate(tensors.items(), 1):
        files[name] = f"model-{number:05}-of-{len(tensors):05}.safetensors"
        save(folder / files[name], **{name: array})
    return json.dumps({"weight_map": files}).encode()


def save_indexed(folder, **tensors):
    publish(folder / INDEX, save_shards(folder, **tensors))
    return folder


def save_columns(folder, name, array, ways):
    """One matrix in column shards, as DCP's Hugging Face writer leaves it."""
    folder.mkdir(parents=True)
    start = 0
    for rank, part in enumerate(np.array_split(array, ways, axis=1), 1):
        info = {"DCP_SHARDING_INFO": json.dumps({name: {"saved_offsets": [0, start]}})}
        path = folder / f"shard-{rank:05}-model-00001-of-00001.safetensors"
        path.write_bytes(safetensors_bytes({name: part}, info))
        start += part.shape[1]
    return folder


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(-(1 << 31), 1 << 31, shape, dtype=np.int32)


def filled(value, count=1024):
    return np.full(count, value, dtype=np.int32)


def names(folder):
    return set(os.listdir(folder))


def manifest(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_text())


def box_name(offsets, sizes):
    return ",".join(f"{at}:{at + size}" for at, size in zip(offsets, sizes, strict=True)) or ":"


@contextlib.contextmanager
def opened(path, flags=0):
    fd = os.open(path, os.O_RDONLY | flags)
    try:
        yield fd
    finally:
        os.close(fd)


def read_direct(path, offset=0, length=None):
    with opened(path, os.O_DIRECT) as fd:
        return os.pread(fd, os.fstat(fd).st_size + 1 if length is None else length, offset)


def read_mapped(path, flags=mmap.MAP_SHARED, open_flags=0):
    with opened(path, open_flags) as fd, mmap.mmap(fd, 0, flags, mmap.PROT_READ) as mapping:
        return mapping[:]


def table_entry(point):
    """The source, type and options in the mount table, or None."""
    for line in Path("/proc/self/mounts").read_text().splitlines():
        source, where, kind, options, *_ = line.encode().split()
        if where.decode("unicode_escape") == str(point):
            return source.decode("unicode_escape"), kind.decode(), set(options.decode().split(","))
    return None


@contextlib.contextmanager
def foreground(source, point, *options, **popen):
    with subprocess.Popen([CKPTFS, "mount", "-f", source, point, *options], **popen) as daemon:
        try:
            wait_until(lambda: table_entry(point) and os.path.ismount(point))
            yield daemon
        finally:
            daemon.kill()


def status(path):
    return json.loads(run("status", "--json", path).stdout)


def is_idle(path):
    now = status(path)
    return now["running_loads"] == now["held"] == now["slots_in_use"] == 0


def memory_field(pid, key):
    """A line of /proc/PID/status, in bytes."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(key))


def children(pid):
    for path in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # ended meanwhile
            if f"\nPPid:\t{pid}\n".encode() in path.read_bytes():
                yield int(path.parent.name)


def short_quarantine():
    """An environment in which ASan does not hold on to freed memory or to ended calls' frames."""
    options = os.environ.get("ASAN_OPTIONS", "")
    options += ":quarantine_size_mb=1:detect_stack_use_after_return=0"
    return {**os.environ, "ASAN_OPTIONS": options}


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def holds_files_in(pid, folder):
    links = []
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed meanwhile
            links.append(fd.readlink())
    return any(link.is_relative_to(folder) for link in links)


def heed_signals():
    """A preexec_fn. Under nohup or as a shell's background job, tests start with these ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


# The commands of ckptfs/ioctl.h, by number and size. The first field of most is the result.
RESULT_SIZE = 1072
VERSION, ADD, RUN, PROGRESS, CANCEL, WARM, EVICT = (
    direction << 30 | size << 16 | 0xCE << 8 | number
    for direction, number, size in [
        (2, 0, 64),
        (3, 2, RESULT_SIZE + 16 + 30 * 496),
        (3, 3, RESULT_SIZE + 32),
        (2, 4, 32),
        (0, 5, 0),
        (3, 7, RESULT_SIZE + 32),
        (3, 8, RESULT_SIZE + 32),
    ]
)
IS_CHECKPOINT, CAN_UPLOAD = 1, 2
libc = ctypes.CDLL(None, use_errno=True)


def ioctl(fd, command, after_result=b""):
    """Returns errno, or 0, and the argument. Unlike fcntl.ioctl, it lets other threads run."""
    size = command >> 16 & 0x3FFF
    argument = ctypes.create_string_buffer((bytes(RESULT_SIZE) + after_result)[:size], size)
    failed = libc.ioctl(fd, ctypes.c_ulong(command), argument)
    return ctypes.get_errno() if failed else 0, argument.raw


def features(fd):
    return struct.unpack_from("QII", fcntl.ioctl(fd, VERSION, bytes(64)))[2]


def add_empty_requests(fd, count):
    """Queues requests for no elements of tensor 0."""
    return ioctl(fd, ADD, struct.pack("QI", 0, count))[0]


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def in_namespace(script, *arguments):
    """Runs a script that has a mount table of its own, and returns its output."""
    command = ["unshare", "--mount", "sh", "-ec", script, "sh", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout
