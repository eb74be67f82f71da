"""How each format is made, by its own writer. The row `save` times these same saves."""

import contextlib
import dataclasses
import json
import math
import os
import struct
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from common import CKPTFS, files_under

from board import native
from board.models import Model, box, corner, extent


@dataclasses.dataclass
class Job:
    path: Path
    model: Model
    state: dict
    settings: dict
    source: Path | None


def flush(path):
    for file in files_under(path):
        with contextlib.suppress(FileNotFoundError), file.open("rb") as f:
            os.fdatasync(f.fileno())


def flushed(save, folder):
    """Keeps the disk busy from a buffered writer's first byte, which the kernel does not."""
    done = threading.Event()

    def keep_flushing():
        while not done.wait(0.05):
            flush(folder)

    def run():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(keep_flushing)
            try:
                save()
            finally:
                done.set()
        flush(folder)

    return run


def as_safetensors(job):
    from safetensors.torch import save_file

    names = list(job.state)
    step = -(-len(names) // 4)

    def shard(first):
        tensors = {name: job.state[name] for name in names[first : first + step]}
        save_file(tensors, job.path / f"model-{first // step}.safetensors", {"format": "pt"})

    def run():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(shard, range(0, len(names), step)))

    return run


def as_sparse(job):
    """A safetensors file that is one hole, so that O_DIRECT reads of it need no disk."""
    header, end = {}, 0
    for name, shape in job.model.shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def run():
        job.path.write_bytes(struct.pack("<Q", len(text)) + text)
        os.truncate(job.path, 8 + len(text) + end)

    return run


def as_dcp(job):
    """What dcp.save does on each rank, with threads for the ranks."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import metadata, planner
    from torch.distributed.checkpoint.default_planner import create_default_global_save_plan

    def item(name, rank):
        tensor = job.state[name]
        index = box(tensor.shape, job.model.saved_dim, rank, job.model.savers)
        chunk = dcp.ChunkStorageMetadata(corner(index), extent(index))
        properties = metadata.TensorProperties.create_from_tensor(tensor)
        return dcp.WriteItem(
            metadata.MetadataIndex(name, chunk.offsets),
            planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(chunk, properties, tensor.shape),
        )

    class ChunkPlanner(dcp.DefaultSavePlanner):
        def resolve_data(self, write_item):
            chunk = write_item.tensor_data.chunk
            index = [slice(a, a + n) for a, n in zip(chunk.offsets, chunk.sizes, strict=True)]
            part = job.state[write_item.index.fqn][tuple(index)]
            return part.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def run():
        writer = dcp.FileSystemWriter(job.path, per_thread_copy_ahead=0)
        writer.set_up_storage_writer(True, rank=0)
        plans = [
            writer.prepare_local_plan(dcp.SavePlan([item(name, rank) for name in job.state]))
            for rank in range(job.model.savers)
        ]
        plans, described = create_default_global_save_plan(plans)
        with ThreadPoolExecutor(8) as pool:
            results = pool.map(
                lambda plan: writer.write_data(plan, ChunkPlanner()).wait(),
                writer.prepare_global_plan(plans),
            )
            writer.finish(described, list(results))

    return run


def as_torch(job):
    return lambda: torch.save(job.state, job.path)


def as_flashpack(job):
    from flashpack import pack_to_file

    return lambda: pack_to_file(job.state, str(job.path), None)


def as_tensorizer(job):
    from tensorizer import TensorSerializer

    def run():
        serializer = TensorSerializer(str(job.path))
        serializer.write_state_dict(job.state)
        serializer.close()

    return run


def as_fastsafetensors(job):
    from fastsafetensors import ParallelSaver

    return lambda: ParallelSaver(fsync=True).save(job.state, str(job.path / "model"))


def as_pack(compress):
    return lambda job: native.saver(job.path, job.settings, job.state, compress)


def as_tiled(*flags):
    def prepare(job):
        splits = [f"--split={rule}" for rule in job.model.split_rules]
        command = [CKPTFS, "pack", job.source, job.path, "--ways=4", *splits, *flags]
        return lambda: subprocess.run(command, check=True)

    return prepare


class Format(NamedTuple):
    writer: str
    prepare: Callable
    file: str = ""  # within the format's folder, unless that is the checkpoint
    source: str | None = None  # the format that it is converted from
    needs_values: bool = True


# In the order in which they are made: the likeliest to save fastest is first.
FORMATS = {
    "fastsafetensors": Format("fastsafetensors", as_fastsafetensors),
    "safetensors": Format("safetensors", as_safetensors),
    "tmpfs": Format("safetensors", as_safetensors),
    "sparse": Format("truncate", as_sparse, "model.safetensors", needs_values=False),
    "flashpack": Format("flashpack", as_flashpack, "model.flashpack"),
    "tensorizer": Format("tensorizer", as_tensorizer, "model.tensors"),
    "torch": Format("torch.save", as_torch, "model.pt"),
    "dcp": Format("dcp.save", as_dcp),
    "pack": Format("ckptfs", as_pack(False), "model.pack"),
    "compressed": Format("ckptfs", as_pack(True), "model.pack"),
    "tiled": Format("ckptfs", as_tiled(), "model.pack", "safetensors", False),
    "tiled-compressed": Format(
        "ckptfs", as_tiled("--compress"), "model.pack", "safetensors", False
    ),
}
