"""ckptfs export --format dcp, as PyTorch's own reader takes it."""

import copy
import math
import os

import ckptfs
import pytest
import torch
import torch.distributed.checkpoint as dcp
from python.helpers import assert_same, raw
from support import corpus_case, peak_memory, refusal, run, sha256
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils._pytree import tree_map

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]


def test_a_job_comes_back_with_its_values_and_nesting(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(5, 70_000), torch.nn.BatchNorm1d(70_000))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 5)).sum().backward()
    optimizer.step()
    values = {
        "step": 1 << 40,
        "huge": 1 << 70,
        "loss": [math.nan, -math.inf, -0.0, 1e-300, -3, None, True, [[], False]],
        "text": 'a "b"\0\né\U0001f600',
        "pair": (1, "b"),
        "dtype": torch.bfloat16,
    }
    state = {"model": model.state_dict(), "optim": optimizer.state_dict(), "a.b": values}
    state["list"] = [torch.ones(2), {"empty": torch.ones(0, 3), "none": {}}]
    with ckptfs.Saver(tmp_path) as saver:
        saver.save(state, "step")
    run("export", tmp_path / "step", tmp_path / "out", "--format", "dcp")
    run("verify", tmp_path / "out")

    got = tree_map(lambda it: it * 0 if torch.is_tensor(it) else it, copy.deepcopy(state))
    got["a.b"], got["optim"]["param_groups"][0]["lr"] = dict.fromkeys(values), None
    dcp.load(got, checkpoint_id=tmp_path / "out")
    assert_same(got, state)

    dcp.save(state, checkpoint_id=tmp_path / "theirs")
    run("diff", tmp_path / "theirs", tmp_path / "out")
    for name in "theirs", "out":
        dcp_to_torch_save(tmp_path / name, tmp_path / f"{name}.pt")
    assert_same(
        *(torch.load(tmp_path / f"{it}.pt", weights_only=False) for it in ("out", "theirs"))
    )


def test_a_tuple_with_tensors_loads_into_a_list(tmp_path):
    ckptfs.save({"pair": (torch.ones(2), 3)}, tmp_path / "a.pack")
    run("export", tmp_path / "a.pack", tmp_path / "out", "--format=dcp")
    dcp.load(got := {"pair": [torch.zeros(2), 0]}, checkpoint_id=tmp_path / "out")
    assert_same(got, {"pair": [torch.ones(2), 3]})


@pytest.mark.parametrize("case", ["pt_dtypes", "pt_training", "dcp_zstd", "st_hf_sharded"])
def test_the_corpus(tmp_path, case):
    source, expected = corpus_case(case)
    run("export", source, tmp_path / "out", "--format=dcp")
    entries = dcp.FileSystemReader(tmp_path / "out").read_metadata().state_dict_metadata
    got = {
        name: torch.empty(it.size, dtype=it.properties.dtype) if hasattr(it, "size") else None
        for name, it in entries.items()
    }
    dcp.load(got, checkpoint_id=tmp_path / "out")
    for name, it in expected["tensors"].items():
        assert sha256(raw(got.pop(name))) == it["sha256"], name
    with ckptfs.open(source) as checkpoint:
        values = {name: checkpoint.value(name) for name in checkpoint.value_names}
        assert_same(got, {name: it for name, it in values.items() if it != {} or name in got})
        assert all((tmp_path / "out" / k).read_bytes() == it for k, it in checkpoint.assets.items())


@pytest.mark.slow
def test_large_tensors_are_cut_and_memory_is_bounded(tmp_path):
    row = torch.arange(17 << 20, dtype=torch.int32).view(17, -1)
    state = {"wide": torch.stack([row, -row])}
    state |= {f"tied{i}": state["wide"] for i in range(3)}
    ckptfs.save(state, tmp_path / "a.pack")
    peak = peak_memory("export", tmp_path / "a.pack", tmp_path / "out", "--format=dcp")
    assert peak < 2 * state["wide"].nbytes
    entries = dcp.FileSystemReader(tmp_path / "out").read_metadata().state_dict_metadata
    assert [tuple(it.sizes[:2]) for it in entries["wide"].chunks] == [(1, 16), (1, 1)] * 2
    got = {"tied2": torch.empty_like(state["wide"])}
    dcp.load(got, checkpoint_id=tmp_path / "out")
    assert torch.equal(got["tied2"], state["wide"])


def test_what_dcp_cannot_hold_is_refused(tmp_path):
    ckptfs.save({"a\udcff": torch.ones(1)}, tmp_path / "name.pack")
    ckptfs.save({"v": ckptfs.Opaque("[1, <thing>]")}, tmp_path / "text.pack")
    for source, words in ("name.pack", "must be UTF-8"), ("text.pack", "value 'v': only a desc"):
        assert words in refusal("export", tmp_path / source, tmp_path / "out", "--format=dcp")
    assert "neither" in refusal("export", tmp_path / "text.pack", tmp_path / "out", "--format=pt")
    assert sorted(os.listdir(tmp_path)) == ["name.pack", "text.pack"]
