"""Four gloo ranks load with `group=`: group_job.py BUCKET FOLDER DEVICE CASE...

Each case reads its own copy, BUCKET/CASE.safetensors, of FOLDER/model.safetensors.
"""

import errno
import multiprocessing
import sys
from datetime import timedelta

import ckptfs
import pytest
import torch
import torch._dynamo  # DTensor imports it late, which each rank would repeat
import torch.distributed as dist
from ckptfs import _division
from safetensors.torch import load_file
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

RANKS = 4


def empty(stored, **kind):
    return {name: torch.zeros_like(tensor, **kind) for name, tensor in stored.items()}


def load(state, url, group=None, **options):
    return ckptfs.load_into(state, url, group=group or dist.group.WORLD, **options)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def replicas(url, stored, rank):
    """Ranks differ in dtype, strides and kind of tensor."""
    expected = {
        k: v.half() if rank == 1 and v.is_floating_point() else v for k, v in stored.items()
    }
    with torch.inference_mode(rank == 2):
        state = empty(expected)
    if rank == 3:
        state["a"] = torch.nn.Parameter(state["a"].T.contiguous().T)
    shown = []
    done = load(state, url, progress=lambda *it: shown.append(it))
    assert_equal(state, expected)
    assert shown[-1] == (done.report.bytes,) * 2
    assert done.report.bytes == sum(tensor.nbytes for tensor in state.values())


def shards(url, stored, rank):
    """Two replicas of two shards, of rows and of columns."""
    mesh = DeviceMesh(stored["a"].device.type, [[0, 1], [2, 3]])
    dims = {"a": 0, "b": 1}
    expected = {name: stored[name].chunk(2, dim)[rank % 2] for name, dim in dims.items()}
    local = empty(expected, memory_format=torch.contiguous_format)
    state = {k: DTensor.from_local(local[k], mesh, [Replicate(), Shard(dims[k])]) for k in dims}
    load(state, url)
    assert_equal(local, expected)


def uneven(url, stored, rank):
    """One wants nothing, one wants something alone, and one has other names."""
    names = [[], ["a", "b"], ["a"], ["a"]][rank]
    state = empty({name: stored[name] for name in names})
    if rank == 3:
        load({"b": state["a"]}, url, select="a", rename="a=b")
    else:
        load(state, url, strict=bool(names))
    assert_equal(state, {name: stored[name] for name in names})


def subgroups(url, stored, rank):
    group, state = [dist.new_group(it) for it in ([0, 2], [1, 3])][rank % 2], empty(stored)
    load(state, url, group)
    assert_equal(state, stored)


def misfit(url, stored, rank):
    state = empty(stored) | ({"b": torch.zeros(3)} if rank == 2 else {})
    with pytest.raises(ValueError, match="does not fit" if rank == 2 else "rank 2 .* does not fit"):
        load(state, url)
    assert not state["a"].any()


def missing(url, stored, rank):
    with pytest.raises(FileNotFoundError, match=r"none\.pt"):
        load(empty(stored), url.replace("missing.safetensors", "none.pt") if rank == 1 else url)


def different(url, stored, rank):
    with pytest.raises(OSError, match="ranks 0 and 3") as raised:
        load(empty(stored), url.replace("different", "misfit") if rank == 3 else url)
    assert raised.value.errno == errno.ESTALE


def refused(url, stored, rank):
    """The server refuses one range, which only one rank asks for."""
    with pytest.raises(PermissionError, match="AccessDenied"):
        load(empty(stored), url)


def interrupted(url, stored, rank):
    def progress(done, total):
        if rank == 0 and done:
            raise KeyboardInterrupt

    with pytest.raises(RuntimeError if rank else KeyboardInterrupt):
        load(empty(stored), url, progress=progress)


def run_rank(rank, bucket, folder, device, cases):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), RANKS, rank)
    stored = load_file(f"{folder}/model.safetensors", device)
    # So that a small model takes several turns.
    _division.SMALL, _division.PIECE, _division.WINDOW = 1 << 16, 1 << 19, 1 << 19
    for case in cases:
        globals()[case](f"{bucket}/{case}.safetensors", stored, rank)
    dist.barrier()


if __name__ == "__main__":
    # Forking spares each rank the import of PyTorch.
    fork, arguments = multiprocessing.get_context("fork"), (*sys.argv[1:4], sys.argv[4:])
    workers = [fork.Process(target=run_rank, args=(rank, *arguments)) for rank in range(RANKS)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))
