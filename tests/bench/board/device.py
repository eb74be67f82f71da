"""The device that loads go to, and its allocators. Only for child processes: CUDA cannot fork."""

import ctypes
import functools
import math
import time
import types

import torch


@functools.cache
def name():
    return "cuda:0" if torch.cuda.is_available() else "cpu"


def is_gpu():
    return name() != "cpu"


def synchronize():
    if is_gpu():
        torch.cuda.synchronize()


def free_unused():
    torch.cuda.empty_cache()


def warm_up():
    """Loads the kernels and streams that peers copy with, to keep that off their clocks."""
    target = torch.zeros(64, 32, dtype=torch.bfloat16, device=name())
    for source in torch.ones(64, 64), torch.ones(64, 64, dtype=torch.bfloat16):
        target.copy_(source[:, :32])
        target.copy_(source.to(name())[:, :32])
    if is_gpu():
        torch.cuda.Stream().synchronize()


def describe():
    """The device's name and, for a GPU, the best uploads from pinned memory in bytes a second."""
    if not is_gpu():
        return {"device": "cpu"}
    source = torch.ones(1 << 28, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device=name())

    def speed(size):
        pairs = list(zip(target.split(size), source.split(size), strict=True))
        synchronize()
        start = time.perf_counter()
        for to, piece in 4 * pairs:
            to.copy_(piece, non_blocking=True)
        synchronize()
        return 4 * source.nbytes / (time.perf_counter() - start)

    sizes = {"PCIe": source.nbytes, "PCIe in 2 MiB copies": 2 << 20}
    links = {what: max(speed(size) for _ in range(5)) for what, size in sizes.items()}
    return {"device": torch.cuda.get_device_name(), "links": links}


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def call(function, *args):
    """Calls the CUDA driver, passing Python's integers as 64 bits."""
    args = [ctypes.c_uint64(arg) if isinstance(arg, int) else arg for arg in args]
    if code := getattr(driver(), function)(*args):
        raise RuntimeError(f"{function} failed with code {code}")


def from_pool(size):
    address = ctypes.c_uint64()
    call("cuMemAllocAsync", ctypes.byref(address), size, 0)
    return address.value


def from_vmm(size):
    size += -size % (2 << 20)
    pinned, on_device, read_write = 1, 1, 3
    properties = (ctypes.c_uint32 * 8)(pinned, 0, on_device, 0)  # CUmemAllocationProp
    access = (ctypes.c_uint32 * 3)(on_device, 0, read_write)  # CUmemAccessDesc
    address, handle = ctypes.c_uint64(), ctypes.c_uint64()
    call("cuMemAddressReserve", ctypes.byref(address), size, 0, 0, 0)
    call("cuMemCreate", ctypes.byref(handle), size, properties, 0)
    call("cuMemMap", address, size, 0, handle, 0)
    call("cuMemSetAccess", address, size, access, 1)
    return address.value


def bytes_at(address, size):
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device=name())


def allocator(kind):
    """A function from a size to that many bytes. Raw memory lasts until the process ends."""
    if kind == "cupy":
        import cupy

        return lambda size: torch.from_dlpack(cupy.empty(size, "uint8"))
    if kind in ("async", "vmm"):
        allocate = from_pool if kind == "async" else from_vmm
        return lambda size: bytes_at(allocate(size), size)
    if kind == "expandable":
        torch.cuda.empty_cache()
        torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    elif kind != "torch":
        raise ValueError(f"no allocator is called {kind}")
    return lambda size: torch.empty(size, dtype=torch.uint8, device=name())


def destinations(shapes, kind):
    """BF16 tensors whose value no source has, with their memory already touched."""
    allocate = allocator(kind)
    return {
        key: allocate(2 * math.prod(shape)).view(torch.bfloat16).view(shape).fill_(77)
        for key, shape in shapes.items()
    }
