"""Steers client.c, and keeps beside each of its buffers the bytes that must be there."""

import contextlib
import enum
import itertools
import json
import mmap
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gpu.models import random_box, random_strides, span
from support import BUILD, run, wait_until

REAL = os.environ.get("CKPTFS_GPU") == "real"
MIB = 1 << 20
GUARD = 0xA5
MARGIN = 264  # guard bytes around a destination: aligned for any dtype, and no better
ALLOCATORS = ["plain", "vmm", "pool", "host"]


def environment(state=None, **switches):
    """For a process that uses the GPU. `switches` and the folder `state` are the double's."""
    folders = [BUILD / ".libs", BUILD, *([] if REAL else [BUILD / "tests" / "gpu" / "double"])]
    inherited = os.environ.get("LD_LIBRARY_PATH")
    env = {**os.environ, **{f"FAKE_CUDA_{key.upper()}": str(n) for key, n in switches.items()}}
    env["LD_LIBRARY_PATH"] = ":".join(map(str, folders + ([inherited] if inherited else [])))
    if not REAL:
        env.pop("CUDA_VISIBLE_DEVICES", None)
    if state:
        env["FAKE_CUDA_STATE"] = str(state)
    return env


def cufile_environment():
    return {**environment(), "CUFILE_FORCE_COMPAT_MODE": "true"}


class Double:
    """The switches and counters of the double in one process, as attributes (double/double.h)."""

    NAMES_SIZE = 1024

    def __init__(self, state, pid):
        path = state / str(pid)
        wait_until(lambda: path.exists() and path.stat().st_size)
        with path.open("r+b") as file:
            shared = mmap.mmap(file.fileno(), 0)
        names = shared[: self.NAMES_SIZE].rstrip(b"\0").decode().split()
        vars(self).update(names=names, values=memoryview(shared)[self.NAMES_SIZE :].cast("q"))

    def __getattr__(self, name):
        return self.values[self.names.index(name)]

    def __setattr__(self, name, value):
        self.values[self.names.index(name)] = value

    def held(self):
        """What the process holds, without the kinds of which it has none."""
        kinds = ["contexts", "streams", "events", "allocations", "imports", "pins", "in_flight"]
        return {kind: getattr(self, kind) for kind in [*kinds, "modules"] if getattr(self, kind)}


def status(point):
    return json.loads(run("status", "--json", point).stdout)


def wait_for_uploads(folder, before=0):
    wait_until(lambda: status(folder)["uploaded_bytes"] > before)


def descriptors(process):
    return len(list(Path(f"/proc/{process.pid}/fd").iterdir()))


class Way(enum.IntFlag):
    LOCAL = 1
    IPC = 2
    BOUNCE = 4
    MOUNT_READ = 8
    UNPINNED = 16
    CUFILE = 32
    GPU_DECODED = 64
    NO_KERNEL = 128
    UPDATED = 256


class Report(NamedTuple):
    bytes: int
    page_cache: int
    ways: Way
    way: str
    fallback: str


class Refused(OSError):
    """A call of the library or an ioctl failed."""

    def __init__(self, code, message, request):
        super().__init__(code, message)
        self.request = request


class Client:
    """A running client.c. Leaving the context requires it to exit cleanly, unless it was killed."""

    def __init__(self, env=None, **popen):
        self.process = subprocess.Popen(
            [BUILD / "tests" / "gpu" / "client"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=env or environment(),
            text=True,
            **popen,
        )
        self.buffers = {}
        self.killed = False

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            self.kill()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.stdout.close()
        assert self.process.wait(60) == 0 or self.killed

    def kill(self):
        self.killed = True
        self.process.kill()

    def send(self, *words):
        print(*map(_spell, words), sep="\t", file=self.process.stdin, flush=True)

    def receive(self):
        line = self.process.stdout.readline()
        assert line, f"the client ended with status {self.process.wait()}"
        code, request, text = line[:-1].split("\t", 2)
        if int(code):
            assert text, f"error {code} came without a message"
            raise Refused(int(code), text, int(request))
        return text

    def __call__(self, *words):
        self.send(*words)
        return self.receive()

    def open(self, path, **options):
        self("close")
        self("open", path, *itertools.chain(*options.items()))

    def reset(self):
        self("close")
        self("forget")
        for buffer in list(self.buffers.values()):
            buffer.free()


def _spell(word):
    if isinstance(word, list | tuple):
        return ",".join(map(str, word))
    return word.hex() if isinstance(word, bytes) else "-" if word is None else word


class Buffer:
    """An allocation, full of guard bytes at first."""

    def __init__(self, client, size, allocator="plain", device=0):
        self.client = client
        self.number = next(n for n in itertools.count() if n not in client.buffers)
        self.expected = np.full(size, GUARD, "u1")
        self.wanted = np.zeros(size, bool)
        client("alloc", self.number, ALLOCATORS.index(allocator), device, size)
        client.buffers[self.number] = self
        self.wipe()

    def _exchange(self, verb, data=None):
        with tempfile.NamedTemporaryFile() as file:
            file.truncate(self.expected.size)
            if data is not None:
                file.write(data)
                file.flush()
            self.client(verb, self.number, file.name)
            return np.fromfile(file.name, "u1") if data is None else None

    def wipe(self, verb="put"):
        """Puts the guard bytes back. The verb "queue" leaves that to the client's stream."""
        self._exchange(verb, np.full_like(self.expected, GUARD))

    def upload_expected(self, verb="put"):
        self._exchange(verb, self.expected)

    def read(self):
        return self._exchange("get")

    def expect(self, array, offset, strides=None):
        if array.size:
            np.ndarray(array.shape, array.dtype, self.expected, offset, strides)[...] = array
            cells = np.ndarray(array.shape, array.dtype, self.wanted, offset, strides)
            cells[...] = int.from_bytes(b"\1" * array.itemsize, "little")

    def check(self):
        found = self.read()
        if not np.array_equal(found, self.expected):
            wrong = np.flatnonzero(found != self.expected)
            raise AssertionError(
                f"{wrong.size} of {found.size} bytes differ, from {wrong[0]} to {wrong[-1]}; the "
                f"first is {found[wrong[0]]:#x} and not {self.expected[wrong[0]]:#x}"
            )

    def check_guards(self):
        """After a failed load, when only the bytes outside its destinations are defined."""
        assert (self.read()[~self.wanted] == GUARD).all()

    def export(self):
        """The IPC handle, then the device's UUID."""
        return bytes.fromhex(self.client("export", self.number))

    def free(self):
        self.client("free", self.number)
        del self.client.buffers[self.number]


class Piece(NamedTuple):
    """A request, and the array that it must deliver."""

    name: str
    array: np.ndarray
    box: tuple | None = None
    strides: list | None = None
    dtype: str = ""


BALLAST = Piece("ballast", np.zeros((2, 1), "u1"), (slice(0, 2), slice(0, 1)))


def whole(model):
    return [Piece(name, array) for name, array in model.arrays.items()] + [BALLAST] * model.ballast


def sliced(model, name, box, strides=None):
    shape = model.arrays[name].shape
    box = tuple(slice(*term.indices(n)[:2]) for term, n in zip(box, shape, strict=True))
    return Piece(name, model.arrays[name][box], box, strides)


def lay_out(client, pieces, **where):
    """One buffer for the pieces with guards between, and each one's offset in it."""
    offsets = [MARGIN]
    for piece in pieces:
        offsets.append(offsets[-1] + -(-span(piece.array, piece.strides) // 8) * 8 + MARGIN)
    buffer = Buffer(client, offsets.pop(), **where)
    for piece, offset in zip(pieces, offsets, strict=True):
        buffer.expect(piece.array, offset, piece.strides)
    return buffer, offsets


class Load:
    """A load of the library, from the checkpoint that the client has open."""

    def __init__(self, client, pieces=(), number=0, **where):
        self.client, self.number, self.buffers = client, number, []
        client("new", number)
        if pieces:
            self.place(pieces, **where)

    def place(self, pieces, **where):
        """Adds the pieces, in a new buffer."""
        self.add(pieces, *lay_out(self.client, pieces, **where))

    def add(self, pieces, buffer, offsets):
        self.buffers.append(buffer)
        for piece, offset in zip(pieces, offsets, strict=True):
            start = piece.box and [term.start for term in piece.box]
            size = piece.box and [term.stop - term.start for term in piece.box]
            place = buffer.number, offset, span(piece.array, piece.strides)
            form = piece.dtype, start, size, piece.strides
            self.client("add", self.number, piece.name.encode(), *place, *form)

    def start(self):
        self.client("start", self.number)

    def cancel(self):
        self.client("cancel", self.number)

    def wait(self, cancel_midway=False):
        return _report(self.client("wait", self.number, int(cancel_midway)))

    def run(self):
        return _report(self.client("run", self.number))

    def check(self):
        for buffer in self.buffers:
            buffer.check()

    def verify(self):
        """Runs the load into wiped buffers, checks every byte, and returns its report."""
        for buffer in self.buffers:
            buffer.wipe()
        report = self.run()
        self.check()
        return report


def _report(text):
    count, page_cache, ways, way, fallback = text.split("\t")
    return Report(int(count), int(page_cache), Way(int(ways)), way, fallback)


def load_whole(client, path, model, **where):
    """Loads all of the model from `path`, checks it, and returns the report."""
    client.open(path)
    report = Load(client, whole(model), **where).verify()
    assert report.bytes == model.nbytes
    client.reset()
    return report


def random_pieces(random, model, count):
    """Boxes of the model's tensors, half of them for destinations with strides."""
    names = [name for name, array in model.arrays.items() if array.size and array.ndim]
    pieces = []
    for name in random.choices(names, k=count):
        piece = sliced(model, name, random_box(random, model.arrays[name].shape))
        if random.random() < 0.5:
            piece = piece._replace(strides=random_strides(random, piece.array))
        pieces.append(piece)
    return pieces


def rank_pieces(model, rank, ranks):
    """A rank's share of each tensor's last dimension, so that every rank needs every block."""
    pieces = []
    for name, array in model.arrays.items():
        if array.ndim:
            ends = [array.shape[-1] * part // ranks for part in (rank, rank + 1)]
            pieces.append(sliced(model, name, (*[slice(None)] * (array.ndim - 1), slice(*ends))))
    return pieces
