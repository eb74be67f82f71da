"""Loads a corpus case into host and device memory with NumPy and the CUDA driver alone."""

import ctypes
import hashlib
import json
import sys
from pathlib import Path

import ckptfs
import numpy as np

cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert not cuda.cuInit(0)
assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxPushCurrent_v2(context)


class DeviceArray:
    def __init__(self, like):
        self.shape, self.dtype, self.nbytes = like.shape, like.dtype, like.nbytes
        self.address, self.size = ctypes.c_uint64(), ctypes.c_size_t(like.nbytes)
        assert not cuda.cuMemAlloc_v2(ctypes.byref(self.address), self.size)
        self.__cuda_array_interface__ = {"data": (self.address.value, False)}

    def tobytes(self):
        host = ctypes.create_string_buffer(self.nbytes)
        assert not cuda.cuMemcpyDtoH_v2(host, self.address, self.size)
        return host.raw


case = Path(sys.argv[1])
expected = json.loads((case / "expected.json").read_text())["tensors"]
with ckptfs.open(case / "ckpt") as checkpoint:
    for name, want in expected.items():
        assert hashlib.sha256(checkpoint[name].tobytes()).hexdigest() == want["sha256"]

host = ckptfs.load(case / "ckpt") | {"step": 7}
ckptfs.save(host, "saved.pack", compress=True)
device = {name: DeviceArray(host[name]) for name in expected} | {"step": 0}
ckptfs.load_into(device, "saved.pack")
assert device["step"] == 7
for name in expected:
    assert isinstance(host[name], np.ndarray)
    assert device[name].tobytes() == host[name].tobytes()
