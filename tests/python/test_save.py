"""What save() and the Writer store, hold and refuse, and what the Reader lets run."""

import collections
import io
import os
import sys
import types
import weakref

import ckptfs
import numpy as np
import pytest
from python.helpers import DEVICE, assert_same

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:torch.distributed is")]


@pytest.fixture
def torch():
    import torch
    import torch.distributed.checkpoint

    return torch


@pytest.fixture
def dcp(torch):
    return torch.distributed.checkpoint


@pytest.mark.parametrize("io_mode", ["auto", "buffered"])
def test_a_safetensors_name_gets_that_format(torch, tmp_path, io_mode):
    from safetensors import safe_open
    from safetensors.torch import load_file

    big = torch.rand(2_300_001, device=DEVICE)
    state = {
        "odd": torch.arange(3, dtype=torch.uint8, device=DEVICE),
        "big": big,
        'é "quoted"': torch.rand(3, 5, device=DEVICE).bfloat16().t(),
        "tied": big,
        "empty": torch.ones(0, 2),
        "scalar": torch.tensor(7),
    }
    path = tmp_path / "new" / "folders" / "model.safetensors"
    ckptfs.save(state | {"numpy": np.arange(3)}, path, io=io_mode)
    assert_same(load_file(path), state | {"numpy": torch.arange(3)})
    assert safe_open(path, "pt").metadata() == {"format": "pt"}
    ckptfs.save({}, path)
    assert load_file(path) == {}
    assert os.listdir(path.parent) == [path.name]


def test_what_safetensors_cannot_hold_leaves_the_old_file(torch, tmp_path):
    one, path = torch.ones(1), tmp_path / "a.safetensors"
    ckptfs.save({"w": one}, path)
    before = path.read_bytes()
    for state in {"step": 1}, {"a": {"w": one}}, {0: one}, [one]:
        with pytest.raises(ValueError, match="only a flat dict"):
            ckptfs.save(state, path)
    for state in {"w": one.cdouble()}, {"__metadata__": one}, {"\udc80": one}:
        with pytest.raises(OSError, match=r"a\.safetensors: tensor .*: safetensors"):
            ckptfs.save(state, path)
    with pytest.raises(ValueError, match="compressed"):
        ckptfs.save({"w": one}, path, compress=True)
    assert [it.read_bytes() for it in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize("leaf", [0.1, (0.9, 0.999), np.float32(0.5)])
def test_many_small_values_cost_little(torch, tmp_path, leaf):
    log = [{"step": i, "leaf": leaf} for i in range(2000)]
    ckptfs.save({"log": log}, tmp_path / "a.pack")
    assert (tmp_path / "a.pack").stat().st_size < 2000 * (160 if type(leaf) is float else 560)
    assert_same(ckptfs.open(tmp_path / "a.pack").value("log.1999.leaf"), leaf)


@pytest.mark.parametrize("how", ["a.pack", "a.safetensors", "writer"])
def test_the_storage_outlives_its_parameter(torch, dcp, tmp_path, monkeypatch, how):
    param = torch.nn.Parameter(torch.ones(1000))
    storage, write = weakref.ref(param.untyped_storage()), ckptfs._core.write_pack

    def write_after_a_swap(*args):
        param.data = torch.zeros(1000)
        assert storage() is not None
        write(*args)

    monkeypatch.setattr(ckptfs._core, "write_pack", write_after_a_swap)
    if how == "writer":
        dcp.save({"w": param}, storage_writer=ckptfs.dcp.Writer(tmp_path / how))
    else:
        ckptfs.save({"w": param}, tmp_path / how)
    assert_same(ckptfs.load(tmp_path / how), {"w": torch.ones(1000)})


def test_a_shard_is_not_saved_as_the_whole(torch, dcp, tmp_path):
    part = torch.ones(2, 2)
    part.global_shape, part.global_offsets = (4, 2), ((2, 0),)
    part.local_offsets, part.local_sizes = ((0, 0),), ((2, 2),)
    chunked = types.SimpleNamespace(__create_chunk_list__=list)
    for state in {"w": part}, {"w": [chunked]}:
        with pytest.raises(TypeError, match="one rank's shard"):
            ckptfs.save(state, tmp_path / "new" / "a.pack")
    assert not os.listdir(tmp_path)


def test_parameters_that_zero_3_has_emptied_are_refused(torch, dcp, tmp_path, monkeypatch):
    model = torch.nn.Linear(2, 3)
    model.register_buffer("unused", torch.empty(0))
    ckptfs.save(model, tmp_path / "whole.pack")
    # As deepspeed.zero.Init leaves a parameter.
    model.weight.ds_numel, model.weight.data = 6, torch.empty(0)
    for state in model, {"model": model}, dict(model.named_parameters()):
        with pytest.raises(ValueError, match="weight': ZeRO-3"):
            ckptfs.save(state, tmp_path / "a.pack")
    monkeypatch.setitem(sys.modules, "deepspeed", types.ModuleType("deepspeed"))
    with pytest.raises(dcp.CheckpointException, match="weight': ZeRO-3"):
        dcp.save(model.state_dict(), storage_writer=ckptfs.dcp.Writer(tmp_path / "parts"))
    ckptfs.save({"unused": model.unused}, tmp_path / "a.pack")


@pytest.mark.parametrize("save", ["torch", "ckptfs"])
def test_the_reader_offers_no_empty_dict_of_any_class(torch, dcp, tmp_path, save):
    empty = {"a": {}, "b": collections.Counter(), "c": collections.defaultdict(list)}
    (torch if save == "torch" else ckptfs).save(empty | {"text": "{}", "l": []}, tmp_path / "a")
    assert [*ckptfs.dcp.Reader(tmp_path / "a").read_metadata().state_dict_metadata] == ["text", "l"]


def test_a_cycle_is_refused(tmp_path):
    state = {"list": []}
    state["list"].append(state)
    with pytest.raises(ValueError, match="has a cycle"):
        ckptfs.save(state, tmp_path / "a.pack")


def test_a_planner_may_use_one_buffer_for_every_item(torch, dcp, tmp_path):
    scratch, text = torch.empty(3, 4), io.BytesIO()

    class Saving(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            if torch.is_tensor(value):
                return scratch[: len(value)].copy_(value) if len(value) < 3 else value
            text.seek(text.truncate(0))
            torch.save(value, text)
            return text

    class Loading(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return strided[: item.lengths[0]]

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(tensor)

    want = {name: torch.rand(rows, 4) for name, rows in zip("abcd", (2, 2, 1, 3), strict=True)}
    got = {name: torch.zeros_like(it) for name, it in want.items()} | {"x": 0, "y": 0}
    want |= {"x": 1, "y": (2,)}
    strided = torch.empty(4, 3, dtype=torch.float64).t()
    dcp.save(want, storage_writer=ckptfs.dcp.Writer(tmp_path), planner=Saving())
    dcp.load(got, storage_reader=ckptfs.dcp.Reader(tmp_path), planner=Loading())
    assert_same(got, want)


def test_a_buffer_of_another_size_is_refused(torch, dcp, tmp_path):
    class Saving(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            return torch.ones(2)

    class Loading(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return whole[:2]

    state, whole = {"w": torch.ones(3)}, torch.zeros(3)
    dcp.save(state, storage_writer=ckptfs.dcp.Writer(tmp_path))
    with pytest.raises(dcp.CheckpointException, match="not what it planned"):
        dcp.save(state, storage_writer=ckptfs.dcp.Writer(tmp_path), planner=Saving())
    with pytest.raises(dcp.CheckpointException, match="does not fit"):
        dcp.load(state, storage_reader=ckptfs.dcp.Reader(tmp_path), planner=Loading())
    assert not whole.any()


@pytest.mark.parametrize("form", ["model.safetensors", "parts", "a.pt", "dcp"])
def test_the_reader_runs_code_only_on_request(torch, dcp, tmp_path, form):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    state, path = {"w": torch.ones(1), "v": Marker()}, tmp_path / form
    if form == "a.pt":
        torch.save(state, path)
    elif form == "model.safetensors":
        ckptfs.save(state, tmp_path / "a.pack")
        os.rename(tmp_path / "a.pack", path)
    else:
        writer = dcp.FileSystemWriter if form == "dcp" else ckptfs.dcp.Writer
        dcp.save(state, storage_writer=writer(path))
    strict, trusting = {}, {"weights_only": False}
    if form == "dcp":
        strict, trusting = {"weights_only": True}, {}
    target = {"w": torch.zeros(1), "v": torch.zeros(1)}
    with pytest.raises(dcp.CheckpointException, match="'v' is not plain data; if you trust it"):
        dcp.load(target, storage_reader=ckptfs.dcp.Reader(path, **strict))
    assert not (tmp_path / "ran").exists()
    assert not target["w"].any()
    dcp.load(target, storage_reader=ckptfs.dcp.Reader(path, **trusting))
    assert (tmp_path / "ran").exists()
