"""Which boxes of a DTensor this rank holds."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from . import _core
from ._arrays import dtype_code, in_values, is_dtensor
from ._batch import Batch

Runs = list[range]  # indices along one dimension of the global tensor, in local order


def cut(runs: Runs, part: int, parts: int) -> Runs:
    start, size = _core.shard(sum(map(len, runs)), part, parts)
    kept = []
    for run in runs:
        kept.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in kept if run]


def local_runs(tensor: Any, coordinate: list[int]) -> list[Runs]:
    """PyTorch's own helper gives one box, which a strided shard need not be."""
    held = [[range(extent)] for extent in tensor.shape]
    for placement, part, parts in zip(
        tensor.placements, coordinate, tensor.device_mesh.shape, strict=True
    ):
        if placement.is_replicate() or placement.is_partial():
            continue
        # FSDP2 over tensor parallel shards each of `groups` pieces separately.
        dim, groups = placement.dim, int(getattr(placement, "split_factor", 1))
        pieces = [cut(held[dim], group, groups) for group in range(groups)]
        held[dim] = [run for piece in pieces for run in cut(piece, part, parts)]
    return held


def holds_zeros(tensor: Any, coordinate: list[int]) -> bool:
    """The first rank of a pending sum takes the values, so that they add up exactly."""
    pending = [
        (placement.reduce_op, part)
        for placement, part in zip(tensor.placements, coordinate, strict=True)
        if placement.is_partial()
    ]
    for operation, _ in pending:
        if operation not in ("sum", "avg", "min", "max"):
            raise ValueError(f"cannot load into a DTensor with a pending {operation}")
    return any(operation == "sum" and part for operation, part in pending)


def local_tensor(tensor: Any) -> Any:
    with sys.modules["torch"].no_grad():
        return tensor.to_local().detach()


def local_pieces(target: Any, batch: Batch) -> Iterator[tuple[tuple[slice, ...], Any]]:
    """Each box of the global array that is to be filled here, with the memory that holds it."""
    if not is_dtensor(target):
        yield (), target
        return
    coordinate = target.device_mesh.get_coordinate()
    if coordinate is None:
        return
    local = local_tensor(target)
    held = local_runs(target, coordinate)
    expected = tuple(sum(map(len, runs)) for runs in held)
    if local.shape != expected and (local.numel() or all(expected)):
        raise ValueError(f"{target.placements} give a shard of {expected}, not {local.shape}")
    if holds_zeros(target, coordinate):
        batch.add_zeros(local)
        return
    dtype = dtype_code(local.dtype)
    placed = [zip(runs, itertools.accumulate(map(len, runs)), strict=True) for runs in held]
    for box in itertools.product(*placed):
        starts = in_values(tuple(run.start for run, _ in box), dtype)
        stops = in_values(tuple(run.stop for run, _ in box), dtype)
        # A tensor subclass need not support slicing.
        whole = all(len(runs) == 1 for runs in held)
        piece = local if whole else local[tuple(slice(end - len(run), end) for run, end in box)]
        yield tuple(map(slice, starts, stops)), piece
