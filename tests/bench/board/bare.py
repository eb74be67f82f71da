"""The ways in that need no library: a mount's ioctls, and the command."""

import ctypes
import json
import re
import subprocess
from ctypes import byref, c_uint8, c_uint64

from common import CKPTFS
from gpu import ioctls

from board import device
from board.models import corner, extent


def by_ioctl(job):
    """Reading the manifest and exporting the allocations are on the clock."""
    requests = (ioctls.Request * len(job.targets))()
    uuid, bases = (c_uint8 * 16)(), []
    device.call("cuDeviceGetUuid_v2", uuid, 0)
    for request, (name, target) in zip(requests, job.targets.items(), strict=True):
        base = c_uint64()
        device.call("cuMemGetAddressRange_v2", byref(base), 0, target.data_ptr())
        bases.append(base.value)
        request.buffer.device, request.buffer.offset = uuid, target.data_ptr() - base.value
        request.start = ioctls.Terms(*corner(job.boxes[name]))
        request.size = ioctls.Terms(*extent(job.boxes[name]))
        request.dtype = b"BF16"

    def export(base):
        handle = (c_uint8 * 64)()
        device.call("cuIpcGetMemHandle", handle, base)
        return handle

    def run():
        tensors = json.loads((job.path / "manifest.json").read_bytes())["tensors"]
        handles = {base: export(base) for base in set(bases)}
        for request, name, base in zip(requests, job.targets, bases, strict=True):
            request.tensor, request.buffer.handle = tensors[name]["id"], handles[base]
        with ioctls.opened(job.path) as fd:
            for first in range(0, len(requests), ioctls.BATCH):
                add = ioctls.AddCall(count=min(ioctls.BATCH, len(requests) - first))
                size = ctypes.sizeof(ioctls.Request)
                ctypes.memmove(add.requests, byref(requests, first * size), add.count * size)
                ioctls.call(fd, add)
            ioctls.call(fd, ioctls.RunCall())

    return run


def by_command(job):
    """The time is the one that it reports, which leaves out the context as the others' clocks do.

    It frees what it loads, so the bytes cannot be checked.
    """
    command = [CKPTFS, "load", job.path, f"--device={device.name()}"]
    command += [f"--{key}={value}" for key, value in job.settings.items()]
    if job.scene.ways > 1:
        command += [f"--ways={job.scene.ways}", f"--rank={job.scene.ranks[0]}"]
        command += [f"--split={rule}" for rule in job.model.split_rules]
    job.targets.clear()
    device.free_unused()

    def run():
        said = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        return {"way": "bytes not checked", "reported": float(re.search(r"(\S+) s,", said)[1])}

    return run
