"""Layouts in which each part of the output needs much of the input still take one pass."""

import json
import os

import pytest
from support import run, sha256

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("layout", ["transposed", "zstd"])
def test_a_scan_reads_the_source_about_once(layout, tmp_path, mount):
    import torch
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import load_file
    from torch.distributed.checkpoint._extension import ZStandard

    weight = torch.randint(1 << 15, (4096, 8192), dtype=torch.int16)
    source = tmp_path / "source"
    if layout == "zstd":
        writer = dcp.FileSystemWriter(source, _extensions=[ZStandard()])
        dcp.save({"w": weight}, storage_writer=writer, no_dist=True)
    else:
        weight = weight.t()
        torch.save({"w": weight}, source)
    point = mount(source, "io=direct")
    fd, data = os.open(point / "tensors/w", os.O_RDONLY | os.O_DIRECT), bytearray()
    while piece := os.read(fd, 1 << 20):
        data += piece
    os.close(fd)
    assert sha256(data) == sha256(weight.numpy().tobytes())
    read = json.loads(run("status", point, "--json").stdout)["disk_bytes"]
    assert 0.8 * len(data) < read < 1.5 * len(data)
    run("export", source, tmp_path / "out")
    assert torch.equal(load_file(tmp_path / "out/model.safetensors")["w"], weight)
