"""Which boxes of a sharded tensor this rank holds."""

import itertools
from collections.abc import Iterator
from typing import Any

from . import _core
from ._arguments import Dims
from ._arrays import dtype_code, in_values, instance_of, is_dtensor, local_tensor
from ._batch import Batch

Runs = list[range]  # indices along one dimension of the global tensor, in local order

OFFSET_FIELDS = "global_shape", "global_offsets", "local_offsets", "local_sizes"


def has_offset_fields(value: object) -> bool:
    """Whether it is a CheckpointableTensor: a local tensor that says where its parts belong."""
    return hasattr(value, "global_offsets") and all(hasattr(value, it) for it in OFFSET_FIELDS)


def is_sharded(value: object) -> bool:
    """A DTensor, a CheckpointableTensor, a ShardedTensor, or anything with DCP's chunk list."""
    return (
        hasattr(value, "__create_chunk_list__")
        or has_offset_fields(value)
        or (
            hasattr(value, "local_shards")
            and instance_of(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")
        )
    )


def full_shape(array: Any) -> Dims:
    """The shape of the whole, of which the array may be a shard."""
    return tuple(array.global_shape if has_offset_fields(array) else array.shape)


def own_chunks(shard: Any) -> Iterator[tuple[Dims, Any]]:
    """Where each local part begins in the whole, and its memory. In DCP's order of precedence."""
    if hasattr(shard, "__create_chunk_list__"):
        from torch.distributed.checkpoint.metadata import MetadataIndex

        for i, chunk in enumerate(shard.__create_chunk_list__()):
            part = shard.__get_tensor_shard__(MetadataIndex("", chunk.offsets, i))
            yield tuple(chunk.offsets), checked(part.detach(), chunk.sizes)
    elif has_offset_fields(shard):
        boxes = zip(shard.global_offsets, shard.local_offsets, shard.local_sizes, strict=True)
        for start, local, size in boxes:
            box = tuple(slice(at, at + n) for at, n in zip(local, size, strict=True))
            yield tuple(start), checked(shard.detach()[box], size)
    else:
        for part in shard.local_shards():
            yield tuple(part.metadata.shard_offsets), part.tensor.detach()


def checked(part: Any, size: Dims) -> Any:
    if part.shape != tuple(size):
        raise ValueError(f"a shard of {list(size)} has memory for {list(part.shape)}")
    return part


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


def local_pieces(target: Any, batch: Batch) -> Iterator[tuple[tuple[slice, ...], Any]]:
    """Each box of the global array that is to be filled here, with the memory that holds it."""
    if is_dtensor(target):
        yield from dtensor_pieces(target, batch)
    elif is_sharded(target):
        whole = full_shape(target)
        for start, part in own_chunks(target):
            stop = tuple(at + n for at, n in zip(start, part.shape, strict=True))
            if any(a < 0 or b > n for a, b, n in zip(start, stop, whole, strict=True)):
                raise ValueError(f"a shard from {list(start)} to {list(stop)} is outside {whole}")
            dtype = dtype_code(part.dtype)
            yield tuple(map(slice, in_values(start, dtype), in_values(stop, dtype))), part
    else:
        yield (), target


def dtensor_parts(target: Any) -> Iterator[tuple[Dims, Any]]:
    """Where each local box of a DTensor begins in the whole, and its memory."""
    coordinate = target.device_mesh.get_coordinate()
    if coordinate is None:
        return
    local = local_tensor(target)
    held = local_runs(target, coordinate)
    expected = tuple(sum(map(len, runs)) for runs in held)
    if local.shape != expected and (local.numel() or all(expected)):
        raise ValueError(f"{target.placements} give a shard of {expected}, not {local.shape}")
    placed = [zip(runs, itertools.accumulate(map(len, runs)), strict=True) for runs in held]
    for box in itertools.product(*placed):
        # A tensor subclass need not support slicing.
        whole = all(len(runs) == 1 for runs in held)
        piece = local if whole else local[tuple(slice(end - len(run), end) for run, end in box)]
        yield tuple(run.start for run, _ in box), piece


def dtensor_pieces(target: Any, batch: Batch) -> Iterator[tuple[tuple[slice, ...], Any]]:
    parts, coordinate = [*dtensor_parts(target)], target.device_mesh.get_coordinate()
    if coordinate is not None and holds_zeros(target, coordinate):
        batch.add_zeros(local_tensor(target))
        return
    for start, part in parts:
        stop = tuple(at + n for at, n in zip(start, part.shape, strict=True))
        dtype = dtype_code(part.dtype)
        yield tuple(map(slice, in_values(start, dtype), in_values(stop, dtype))), part
