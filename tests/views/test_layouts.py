"""Layouts in which each part of the output needs much of the input still take one pass."""

import json
import os
import resource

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


def test_commands_read_transposed_chunks_about_once(tmp_path):
    """Each tensor is larger than a batch of export, and together they overflow the cache."""
    import torch
    from safetensors.torch import load_file

    seed = torch.manual_seed(0)
    state = {
        name: torch.empty(8192, 2560, dtype=torch.int64).random_(generator=seed).t()
        for name in "ab"
    }
    source, size = tmp_path / "source", state["a"].nbytes
    torch.save(state, source)

    def run_direct(*args):
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
        output = run(*args, "--io=direct").stdout
        return output, 512 * (resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before)

    data, read = run_direct("cat", source, "a")
    assert sha256(data) == sha256(state["a"].contiguous().numpy())
    assert read < 1.5 * size
    _, read = run_direct("export", source, tmp_path / "out", "--cache=200M")
    assert read < 1.5 * 2 * size
    exported = load_file(tmp_path / "out/model.safetensors")
    assert all(torch.equal(exported[name], state[name]) for name in state)


def test_a_warm_transposed_chunk_is_copied_about_once(tmp_path, mount):
    import torch

    weight = torch.randint(1 << 15, (32768, 1024), dtype=torch.int16).t()
    torch.save({"w": weight}, tmp_path / "source")
    point = mount(tmp_path / "source")
    assert sha256((point / "tensors/w").read_bytes()) == sha256(weight.contiguous().numpy())
    status = json.loads(run("status", point, "--json").stdout)
    assert status["disk_bytes"] + status["page_cache_bytes"] < 3 * weight.nbytes
