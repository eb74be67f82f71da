"""libckptfs through ctypes, with everything but the library's own calls done beforehand."""

import ctypes
import time
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p

from common import BUILD

from board.models import corner, extent


class Error(ctypes.Structure):
    _fields_ = (("code", c_int), ("request", c_int64), ("message", ctypes.c_char * 1024))


class Request(ctypes.Structure):
    _fields_ = (
        ("tensor", c_size_t),
        ("start", POINTER(c_int64)),
        ("size", POINTER(c_int64)),
        ("data", c_void_p),
        ("capacity", c_uint64),
        ("strides", POINTER(c_int64)),
        ("dtype", c_int),
        ("memory", c_int),
    )


class Report(ctypes.Structure):
    _fields_ = (
        ("bytes", c_uint64),
        ("disk_bytes", c_uint64),
        ("page_cache_bytes", c_uint64),
        ("cache_bytes", c_uint64),
        ("seconds", ctypes.c_double),
        ("ways", ctypes.c_uint),
        ("way", c_char_p),
        ("fallback", c_char_p),
    )


class Source(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("name_len", c_size_t),
        ("dtype", c_int),
        ("ndim", c_int),
        ("shape", POINTER(c_int64)),
        ("start", POINTER(c_int64)),
        ("size", POINTER(c_int64)),
        ("data", c_void_p),
        ("memory", c_int),
    )


def numbers(values):
    return (c_int64 * len(values))(*values)


class Library:
    def __init__(self, settings):
        self.c = ctypes.CDLL(BUILD / ".libs" / "libckptfs.so.0")
        self.c.ckptfs_options_new.restype = c_void_p
        self.c.ckptfs_load_report.restype = POINTER(Report)
        self.c.ckptfs_tensor_find.restype = c_int64
        self.c.ckptfs_tensor_find.argtypes = (c_void_p, c_char_p, c_size_t)
        self.options = c_void_p(self.c.ckptfs_options_new())
        for key, value in settings.items():
            self.call("options_set", self.options, key.encode(), value.encode())

    def call(self, function, *args):
        error = Error()
        if getattr(self.c, f"ckptfs_{function}")(*args, byref(error)):
            raise RuntimeError(error.message.decode())

    def place(self, tensor):
        """The fields that say where a tensor lies and what it holds."""
        dtype = self.c.ckptfs_dtype_parse(str(tensor.dtype).removeprefix("torch.").encode())
        return {"data": tensor.data_ptr(), "dtype": dtype, "memory": int(tensor.is_cuda)}


def loader(path, settings, targets, boxes):
    """The call that fills `targets`. It returns its phases' times and the way it took."""
    library = Library(settings)
    c, names = library.c, [name.encode() for name in targets]
    requests = (Request * len(targets))()
    for i, (name, target) in enumerate(targets.items()):
        start, size = numbers(corner(boxes[name])), numbers(extent(boxes[name]))
        requests[i] = Request(0, start, size, capacity=target.nbytes, **library.place(target))
    named = list(zip(requests, names, strict=True))

    def run():
        checkpoint, load, began = c_void_p(), c_void_p(), time.perf_counter()
        library.call("open", bytes(path), library.options, byref(checkpoint))
        for request, name in named:
            request.tensor = c.ckptfs_tensor_find(checkpoint, name, len(name))
        library.call("load_new", checkpoint, byref(load))
        library.call("load_add", load, requests, c_size_t(len(requests)))
        opened = time.perf_counter()
        library.call("load_run", load)
        ran = time.perf_counter()
        report = c.ckptfs_load_report(load).contents
        way = ": ".join(text.decode() for text in (report.way, report.fallback) if text)
        c.ckptfs_load_free(load)
        c.ckptfs_close(checkpoint)
        closed = time.perf_counter()
        return {"open": opened - began, "run": ran - opened, "close": closed - ran, "way": way}

    return run


def saver(path, settings, state, compress):
    library = Library(settings)
    sources = [
        Source(name.encode(), len(name), ndim=t.ndim, shape=numbers(t.shape), **library.place(t))
        for name, t in state.items()
    ]

    def run():
        writer = c_void_p()
        library.call("writer_new", bytes(path), int(compress), library.options, byref(writer))
        for source in sources:
            library.call("writer_add_tensor", writer, byref(source))
        library.call("writer_finish", writer, None, None)
        library.c.ckptfs_writer_free(writer)

    return run
