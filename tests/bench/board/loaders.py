"""The contenders that load. Each imports what it needs and returns the call to time."""

import dataclasses
import warnings
from pathlib import Path

import torch
from common import files_under

from board import bare, device, native
from board.case import Scene
from board.models import Model, corner


@dataclasses.dataclass
class Job:
    folder: Path  # of the format's files
    path: Path  # the checkpoint in it, or in a mount of it
    settings: dict
    targets: dict
    boxes: dict
    model: Model
    scene: Scene

    @property
    def files(self):
        return [str(file) for file in files_under(self.folder) if file.suffix != ".json"]

    @property
    def keywords(self):
        return {k: int(v) if v.isdigit() else v for k, v in self.settings.items()}

    def fill(self, pairs, after_each=lambda: None):
        for name, tensor in pairs:
            self.targets[name].copy_(tensor[self.boxes[name]])
            after_each()


def by_library(job):
    return native.loader(job.path, job.settings, job.targets, job.boxes)


def by_load_into(job):
    import ckptfs

    return lambda: ckptfs.load_into(job.targets, job.path, **job.keywords)


def by_load(job):
    import ckptfs

    # It allocates on its own clock, and its tensors are checked in the targets' place.
    job.targets.clear()
    device.free_unused()
    return lambda: job.targets.update(ckptfs.load(job.path, device=device.name(), **job.keywords))


def by_stream(job):
    import ckptfs

    return lambda: job.fill(ckptfs.stream(job.path, device=device.name(), **job.keywords))


def through_dcp(job, make_reader):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    class BoxPlanner(dcp.DefaultLoadPlanner):
        """Asks for what one rank's DTensors would, without the other ranks."""

        def create_local_plan(self):
            items = []
            for name, target in job.targets.items():
                wanted = dcp.ChunkStorageMetadata(corner(job.boxes[name]), target.shape)
                stored = self.metadata.state_dict_metadata[name]
                items += create_read_items_for_chunk_list(name, stored, [wanted])
            return dcp.LoadPlan(items)

        def lookup_tensor(self, index):
            return job.targets[index.fqn]

    def run():
        reader = make_reader(job.path, **job.keywords)
        dcp.load(job.targets, storage_reader=reader, planner=BoxPlanner())

    return run


def by_our_reader(job):
    import ckptfs.dcp

    return through_dcp(job, ckptfs.dcp.Reader)


def by_dcp(job):
    import torch.distributed.checkpoint as dcp

    return through_dcp(job, dcp.FileSystemReader)


def by_torch(job):
    return lambda: job.fill(torch.load(job.path, "cpu", mmap=True).items())


def by_safetensors(job):
    """Copies from a mapping of the file or, with the flag `device`, has it upload each tensor."""
    from safetensors import safe_open

    keywords = job.keywords | {"device": device.name() if "device" in job.settings else "cpu"}

    def tensors():
        for path in job.files:
            with safe_open(path, "pt", **keywords) as f:
                yield from ((name, f.get_tensor(name)) for name in f.offset_keys())

    return lambda: job.fill(tensors())


def by_view(job):
    """A program that knows nothing of ckptfs, on the safetensors files that a mount shows."""
    return by_safetensors(dataclasses.replace(job, folder=job.path / "safetensors"))


def by_instanttensor(job):
    import instanttensor

    warnings.filterwarnings("ignore", "copy=False")

    def run():
        with instanttensor.safe_open(
            job.files, "pt", device.name(), copy=False, **job.keywords
        ) as f:
            job.fill(f.tensors())

    return run


def by_fastsafetensors(job):
    from fastsafetensors import ParallelLoader

    keywords = {
        "device": device.name(),
        "nogds": True,
        "use_tqdm_on_load": False,
        "accumulate_resident": False,
        "borrowed_tensors": True,
    }
    # A borrowed tensor's copy must end before the next is asked for. Waiting for the whole device
    # would wait for the loader's own uploads too.
    wait = torch.cuda.current_stream().synchronize if device.is_gpu() else lambda: None

    def run():
        loader = ParallelLoader(None, job.files, **keywords | job.keywords)
        job.fill(loader.iterate_weights(), wait)

    return run


def by_runai(job):
    from runai_model_streamer import SafetensorsStreamer

    def run():
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(job.files, device=device.name(), owned=False)
            job.fill(streamer.get_tensors())

    return run


def by_flashpack(job):
    from flashpack.deserialization import iterate_from_flash_tensor, read_flashpack_file

    def run():
        job.fill(iterate_from_flash_tensor(*read_flashpack_file(str(job.path), device.name())))

    return run


def by_tensorizer(job):
    from tensorizer import TensorDeserializer

    def run():
        with (
            torch.no_grad(),
            TensorDeserializer(str(job.path), device=device.name(), **job.keywords) as tensors,
        ):
            job.fill(tensors.items())

    return run


LOADERS = {
    "ckptfs": by_library,
    "ioctl": bare.by_ioctl,
    "command": bare.by_command,
    "view": by_view,
    "load_into": by_load_into,
    "load": by_load,
    "stream": by_stream,
    "dcp.Reader": by_our_reader,
    "dcp.load": by_dcp,
    "torch.load": by_torch,
    "safetensors": by_safetensors,
    "instanttensor": by_instanttensor,
    "fastsafetensors": by_fastsafetensors,
    "runai": by_runai,
    "flashpack": by_flashpack,
    "tensorizer": by_tensorizer,
}
