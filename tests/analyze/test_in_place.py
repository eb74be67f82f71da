"""stats and diff read cached pages where they lie. With io=direct they never do."""

import itertools

import numpy as np
import pytest
from analyze.files import report
from faults.inject import faulty
from formats import craft
from safetensors.numpy import save_file
from support import refusal, run

MIB = 1 << 20


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


@pytest.mark.parametrize("command", ["stats", "diff"])
def test_a_file_that_shrinks_gives_an_error(tmp_path, command):
    paths = [tmp_path / "shrinks", tmp_path / "stays"][: 1 + (command == "diff")]
    for path in paths:
        save_file({"w": np.zeros(6 * MIB, np.uint8)}, path)
    message = refusal(command, *paths, env=faulty(shrink=MIB // 2, path=paths[0]))
    assert f"{paths[0]}: changed after the checkpoint was opened" in message


def test_chunks_in_several_files(tmp_path):
    values, ends = noise(9 * MIB), [0, MIB, 2 * MIB + 8, 5 * MIB - 3, 9 * MIB]
    chunks = [
        craft.Chunk(
            start, end - start, file=f"__{rank}_0.distcp", values=values[start:end].tobytes()
        )
        for rank, (start, end) in enumerate(itertools.pairwise(ends))
    ]
    craft.write(tmp_path / "a", craft.dcp(len(values), *chunks))
    found = report("stats", tmp_path / "a")
    assert found["tensors"]["w"]["mean"] == pytest.approx(values.mean(), rel=1e-12)
    assert found == report("stats", tmp_path / "a", "--io=direct")

    values[:: MIB - 1] ^= 1
    save_file({"w": values}, tmp_path / "b")
    assert report("diff", tmp_path / "a", tmp_path / "b", status=1)["mismatches"] == 10


@pytest.mark.torch
def test_views_and_casts(tmp_path):
    import torch

    x = torch.randn(1024, 1024, generator=torch.manual_seed(0))
    views = {
        "whole": x,
        "rows": x[300:],
        "odd start": x.flatten()[1:],
        "columns": x[:, 256:768],
        "every other row": x[::2],
        "transposed": x.T,
        "repeated": x[0].expand(512, -1),
        "conjugate": x.clone().view(torch.complex64).conj(),
    }
    dense = {name: view.resolve_conj().contiguous().clone() for name, view in views.items()}
    torch.save(views, tmp_path / "a.pt")
    torch.save(dense, tmp_path / "b.pt")
    run("diff", tmp_path / "a.pt", tmp_path / "b.pt")
    for flags in [], ["--dtype=BF16"]:
        found = report("stats", tmp_path / "a.pt", *flags)
        assert found == report("stats", tmp_path / "a.pt", "--io=direct", *flags)
