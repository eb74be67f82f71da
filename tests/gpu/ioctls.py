"""ckptfs/ioctl.h, for a caller that has nothing else."""

import contextlib
import ctypes
import json
import os
from ctypes import Structure, c_char, c_int64, c_uint8, c_uint32, c_uint64

from gpu.harness import Refused

BATCH = 30
STRIDED = 1
RELEASE_GPU = 1
Terms = c_int64 * 16


class Place(Structure):
    _fields_ = (("handle", c_uint8 * 64), ("device", c_uint8 * 16), ("offset", c_uint64))


class Result(Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("bytes", "disk_bytes", "page_cache_bytes", "cache_bytes")),
        ("request", c_int64),
        ("flags", c_uint32),
        ("reserved", c_uint32),
        ("message", c_char * 1024),
    )


class Request(Structure):
    _fields_ = (
        ("buffer", Place),
        ("tensor", c_uint32),
        ("flags", c_uint32),
        ("dtype", c_char * 16),
        ("start", Terms),
        ("size", Terms),
        ("strides", Terms),
    )


class LoadCall(Structure):
    NUMBER = 1
    _fields_ = (
        ("result", Result),
        ("buffer", Place),
        ("offset", c_uint64),
        ("length", c_uint64),
        ("flags", c_uint32),
        ("reserved", c_uint32 * 7),
    )


class AddCall(Structure):
    NUMBER = 2
    _fields_ = (
        ("result", Result),
        ("generation", c_uint64),
        ("count", c_uint32),
        ("reserved", c_uint32),
        ("requests", Request * BATCH),
    )


class RunCall(Structure):
    NUMBER = 3
    _fields_ = (("result", Result), ("flags", c_uint32), ("reserved", c_uint32 * 7))


libc = ctypes.CDLL(None, use_errno=True)


def command(number, size=0, direction=3):
    return ctypes.c_ulong(direction << 30 | size << 16 | 0xCE << 8 | number)


def call(fd, argument):
    """Makes the ioctl that takes this argument, once, and returns its result."""
    result = argument.result
    if libc.ioctl(fd, command(argument.NUMBER, ctypes.sizeof(argument)), ctypes.byref(argument)):
        raise Refused(ctypes.get_errno(), result.message.decode(), result.request)
    return result


def progress(fd):
    """Bytes done and in all."""
    answer = (c_uint64 * 4)()
    assert libc.ioctl(fd, command(4, ctypes.sizeof(answer), direction=2), answer) == 0
    return answer[0], answer[1]


def cancel(fd):
    assert libc.ioctl(fd, command(5, direction=0), None) == 0


@contextlib.contextmanager
def opened(path):
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


def place(buffer, offset):
    return Place.from_buffer_copy(buffer.export() + offset.to_bytes(8, "little"))


def requests(folder, pieces, buffer, offsets):
    tensors = json.loads((folder / "manifest.json").read_bytes())["tensors"]
    made = []
    for piece, offset in zip(pieces, offsets, strict=True):
        request = Request(place(buffer, offset), tensors[piece.name]["id"])
        request.dtype = piece.dtype.encode()
        request.start = Terms(*(term.start for term in piece.box or ()))
        request.size = Terms(*piece.array.shape)
        if piece.strides:
            request.flags, request.strides = STRIDED, Terms(*piece.strides)
        made.append(request)
    return made


def add(fd, made):
    for first in range(0, len(made), BATCH):
        batch = made[first : first + BATCH]
        call(fd, AddCall(count=len(batch), requests=(Request * BATCH)(*batch)))
