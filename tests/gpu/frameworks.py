"""
Usage: frameworks.py torch|cupy NAME EXPECTED.npy PATH...
Loads a tensor from each path into the framework's own memory, checks it, and prints the ways taken.
"""

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

import numpy as np

GUARD, MARGIN = 0xA5, 264
WAYS_AT = 40  # in struct ckptfs_load_report


class Request(ctypes.Structure):
    _fields_ = (
        ("tensor", c_size_t),
        ("start", c_void_p),
        ("size", c_void_p),
        ("data", c_void_p),
        ("capacity", c_uint64),
        ("strides", c_void_p),
        ("dtype", c_int),
        ("memory", c_int),
    )


def load(path, name, address, size):
    library = ctypes.CDLL("libckptfs.so")
    library.ckptfs_load_report.restype = c_void_p
    ckpt, job, error = c_void_p(), c_void_p(), ctypes.create_string_buffer(2048)

    def call(function, *args):
        assert not function(*args, error), error.raw[16:].rstrip(b"\0").decode()

    call(library.ckptfs_open, c_char_p(path.encode()), None, byref(ckpt))
    tensor = library.ckptfs_tensor_find(ckpt, name.encode(), c_size_t(len(name)))
    request = Request(tensor, data=address, capacity=size, memory=1)
    call(library.ckptfs_load_new, ckpt, byref(job))
    call(library.ckptfs_load_add, job, byref(request), c_size_t(1))
    call(library.ckptfs_load_run, job)
    ways = ctypes.c_uint.from_address(library.ckptfs_load_report(job) + WAYS_AT).value
    library.ckptfs_load_free(job)
    library.ckptfs_close(ckpt)
    return ways


def torch_buffer(size):
    import torch

    neighbour = torch.empty(15 << 20, dtype=torch.uint8, device="cuda")
    buffer = torch.zeros(size, dtype=torch.uint8, device="cuda")
    # The guard bytes arrive late, so a load that does not wait for them is overwritten.
    torch.cuda._sleep(200_000_000)
    buffer.fill_(GUARD)
    return (buffer, neighbour), buffer.data_ptr(), lambda: buffer.cpu().numpy()


def cupy_buffer(size):
    import cupy

    buffer = cupy.empty(size, "u1")
    buffer.data.memset_async(GUARD, size)
    return buffer, buffer.data.ptr, buffer.get


def main(framework, name, expected, *paths):
    expected = np.pad(np.load(expected).reshape(-1).view("u1"), MARGIN, constant_values=GUARD)
    for path in paths:
        _kept, address, read = {"torch": torch_buffer, "cupy": cupy_buffer}[framework](
            expected.size
        )
        print(load(path, name, address + MARGIN, expected.size - 2 * MARGIN))
        assert np.array_equal(read(), expected)


if __name__ == "__main__":
    main(*sys.argv[1:])
