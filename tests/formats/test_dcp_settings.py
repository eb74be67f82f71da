"""The rarer ways in which the installed PyTorch can be told to write a distributed checkpoint."""

import pickle

import pytest
from support import refusal, run

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]


def save_compressed(path, tensor):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._extension import ZStandard

    dcp.save({"w": tensor}, storage_writer=dcp.FileSystemWriter(path, _extensions=[ZStandard()]))


@pytest.mark.parametrize("alignment", [1 << 15, 1 << 16])
def test_zstd_items_with_widely_aligned_members(tmp_path, alignment):
    import torch
    from torch.utils.serialization import config

    tensor = torch.arange(200_000)
    with config.patch({"save.storage_alignment": alignment}):
        save_compressed(tmp_path, tensor)
    assert run("cat", tmp_path, "w").stdout == tensor.numpy().tobytes()


def test_versions_of_the_zstd_extension(tmp_path):
    import torch

    def set_version(version):
        metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
        for item in metadata.storage_data.values():
            item.transform_descriptors = [f"stream.zstd/{version}"]
        (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))

    save_compressed(tmp_path, torch.arange(3, dtype=torch.uint8))
    set_version("1.2")
    assert run("cat", tmp_path, "w").stdout == b"\0\1\2"
    set_version("12")
    assert "'stream.zstd/12' is not supported" in refusal("ls", tmp_path)


def test_packed_columns_in_safetensors_items(tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    tensor = torch.arange(32, dtype=torch.uint8).view(4, 8).view(torch.float4_e2m1fn_x2)
    tensor.global_shape, tensor.local_sizes = (4, 8), ((4, 3), (4, 5))
    tensor.global_offsets = tensor.local_offsets = ((0, 0), (0, 3))
    writer = dcp.FileSystemWriter(
        tmp_path, single_file_per_rank=False, serialization_format=SerializationFormat.SAFETENSORS
    )
    dcp.save({"w": tensor}, storage_writer=writer)
    assert len(list(tmp_path.glob("*.distcp"))) == 2
    assert run("cat", tmp_path, "w").stdout == bytes(range(32))
