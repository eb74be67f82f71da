"""save() with a dtype, lazy tensors and iterators."""

import os
import runpy
import sys

import ckptfs
import numpy as np
import pytest
import torch
from python.helpers import DEVICE, assert_same, python
from safetensors.torch import load_file, save_file
from support import ROOT

pytestmark = pytest.mark.torch


@pytest.fixture
def state():
    torch.manual_seed(0)
    return {
        "a.weight": torch.randn(1500, 901),
        "b.weight": torch.randn(3, 5, 7).half(),
        "b.weight_scale": torch.randn(7),
        "step": torch.tensor(1001.0),
        "ids": torch.arange(9),
        "empty": torch.ones(0, 2),
    }


def in_bf16(state):
    return state | {name: state[name].bfloat16() for name in ("a.weight", "b.weight", "empty")}


@pytest.mark.parametrize("kind", ["torch", "numpy", "lazy", "iterator"])
@pytest.mark.parametrize("name", ["a.pack", "a.safetensors"])
def test_dtype_casts_as_a_load_does(tmp_path, state, kind, name):
    save_file(state, tmp_path / "source")
    given = {
        "torch": {k: it.to(DEVICE) for k, it in state.items()},
        "numpy": {k: it.numpy() for k, it in state.items()},
        "lazy": ckptfs.open(tmp_path / "source"),
        "iterator": iter(state.items()),
    }[kind]
    ckptfs.save(given, tmp_path / name, dtype=torch.bfloat16)
    assert_same((ckptfs.load if name == "a.pack" else load_file)(tmp_path / name), in_bf16(state))
    assert sorted(os.listdir(tmp_path)) == [name, "source"]


def test_a_cast_keeps_ties(tmp_path, state):
    ckptfs.save({"a": state["a.weight"], "b": state["a.weight"]}, tmp_path / "a.pack", dtype="f16")
    ckptfs.save(ckptfs.open(tmp_path / "a.pack"), tmp_path / "a.pack", dtype="f64")
    got = ckptfs.load(tmp_path / "a.pack")
    assert got["a"].data_ptr() == got["b"].data_ptr()
    assert_same(got["a"], state["a.weight"].half().double())


@pytest.mark.parametrize("compress", [False, True])
def test_slices_of_several_checkpoints_among_other_entries(tmp_path, state, compress):
    torch.save({"t": state["a.weight"].T}, tmp_path / "one.pt")
    ckptfs.save(state, tmp_path / "two.pack", compress=True)

    def pick(one, two):
        rows = [one["t"][3:, 7], two["b.weight"][1], two["ids"][4], state["ids"], two["empty"]]
        return {"rows": rows, "part": two["a.weight"][5:, :-1], "t": one["t"], "n": 3}

    lazy = pick(ckptfs.open(tmp_path / "one.pt"), ckptfs.open(tmp_path / "two.pack"))
    ckptfs.save(lazy, tmp_path / "a.pack", compress=compress)
    got = {"rows": [], "part": None, "t": None, "n": None}
    ckptfs.load_into(got, tmp_path / "a.pack")
    assert_same(got, pick({"t": state["a.weight"].T}, state))


def test_an_iterator_may_use_its_buffer_again_and_close_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(ckptfs._spool, "WINDOW", 10_000)
    ckptfs.save({"w": torch.ones(3)}, tmp_path / "old.pack")

    def entries(buffer):
        for i, size in enumerate([5, 999, 3000, 1, 2000, 2000]):
            yield f"t{i}", buffer[:size].fill_(i)
        with ckptfs.open(tmp_path / "old.pack") as old:
            yield "old", old["w"]
        yield "more", {"step": 3, "w": buffer[:2]}

    ckptfs.save(entries(torch.empty(3000, device=DEVICE)), tmp_path / "a.pack")
    want = {f"t{i}": torch.ones(n) * i for i, n in enumerate([5, 999, 3000, 1, 2000, 2000])}
    want |= {"old": torch.ones(3), "more.w": torch.ones(2) * 5, "more.step": 3}
    assert_same(ckptfs.load(tmp_path / "a.pack"), want)
    ckptfs.save(ckptfs.stream(tmp_path / "a.pack"), tmp_path / "b.pack")
    assert [*ckptfs.open(tmp_path / "b.pack")] == [*want][:-1]


def test_a_failing_iterator_leaves_the_old_file_and_no_other(tmp_path):
    ckptfs.save({"old": 1}, tmp_path / "a.pack")
    pairs = [("w", torch.ones(3)), ("w", torch.ones(3))]
    with pytest.raises(ValueError, match="both named 'w'"):
        ckptfs.save(iter(pairs), tmp_path / "a.pack")
    with pytest.raises(ValueError, match="dtype"):
        ckptfs.save(unused := iter(pairs), tmp_path / "a.pack", dtype=torch.int8)
    assert len([*unused]) == 2
    assert os.listdir(tmp_path) == ["a.pack"] and ckptfs.load(tmp_path / "a.pack") == {"old": 1}


BOUNDED = """
import ckptfs, numpy, re, sys
ckptfs._spool.WINDOW = 8 << 20
tensors = ((f"t{i}", numpy.full(1 << 20, i, "f4")) for i in range(80))
ckptfs.save(tensors, sys.argv[1], threads=2)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
def test_an_iterator_is_not_held_in_memory(tmp_path):
    assert int(python("-c", BOUNDED, tmp_path / "a.pack")) << 10 < 160 << 20
    assert np.all(ckptfs.open(tmp_path / "a.pack")["t79"].numpy() == 79)


def test_the_example_averages_models(tmp_path, monkeypatch):
    steps = [
        {"w": torch.randn(40, 30).bfloat16(), "b": torch.randn(3), "count": torch.tensor(i)}
        for i in range(3)
    ]
    paths = [tmp_path / name for name in ("mean.safetensors", "1.pack", "2.pt", "3.safetensors")]
    for save, step, path in zip(
        (ckptfs.save, torch.save, save_file), steps, paths[1:], strict=True
    ):
        save(step, path)
    monkeypatch.setattr(sys, "argv", ["average.py", *map(str, paths)])
    runpy.run_path(ROOT / "examples/average.py")
    want = {k: torch.stack([it[k] for it in steps]).double().mean(0) for k in "wb"}
    got = load_file(paths[0])
    assert_same(got, {"w": want["w"].bfloat16(), "b": want["b"].float(), "count": torch.tensor(2)})
