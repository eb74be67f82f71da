"""Key paths give back the containers and keys that names were joined from."""

import collections
import math
import pathlib
import pickle
import random

import ckptfs
import numpy as np
import pytest
from ckptfs._keys import nest, versions_of
from formats.craft import torch_zip, write
from pack import spec_reader
from python.helpers import assert_same
from support import run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
KEYS = ["a", "b.c", "", ".", "0", "é", 7, -3, 2**70, 0.5, None, True, (1, "x.y"), (), (0.5,)]
KEYS += [b"'.\xff", ("'\"\n\\", b"x"), -math.inf, 1e15, 12345678901234568.0, 5e-324, 1e-5]


def rebuilt(source, **options):
    with ckptfs.open(source, **options) as checkpoint:
        items = ckptfs.load(checkpoint).items()
        return nest(((checkpoint._steps(name), it) for name, it in items), len(checkpoint))


def classes(node):
    if isinstance(node, dict):
        items = [(type(key), key, classes(item)) for key, item in node.items()]
        return type(node), getattr(node, "default_factory", None), items
    return (type(node), [*map(classes, node)]) if isinstance(node, list | tuple) else type(node)


def random_tree(rng, leaf, depth):
    kind = rng.randrange(7) if depth else 0
    if kind < 2:
        return rng.choice([leaf(), 1, "x", 0.5, None, b"\xff", {}, [], (), {2}])
    items = [random_tree(rng, leaf, depth - 1) for _ in range(rng.randint(1, 3))]
    if kind < 4:
        return (list, tuple)[kind - 2](items)
    made = ({}, collections.OrderedDict(), collections.defaultdict(list))[kind - 4]
    made.update(zip(rng.sample(KEYS, len(items)), items, strict=True))
    return made


@pytest.mark.torch
def test_every_writer_flattens_alike_and_loses_nothing(tmp_path, mount):
    import torch

    rng = random.Random(5)
    state = {f"t{i}": random_tree(rng, lambda: torch.rand(1), 4) for i in range(150)}
    state |= {"tuple": ({"a": 1},), "list": [{}, collections.Counter()], 0.25: {1.5: torch.ones(1)}}
    torch.save(state, tmp_path / "a.pt")
    ckptfs.save(state, tmp_path / "saved.pack")
    run("pack", tmp_path / "a.pt", tmp_path / "a.pack")
    run("pack", mount(tmp_path / "saved.pack"), tmp_path / "b.pack")
    names = ckptfs.load(tmp_path / "a.pt").keys()
    for source in *tmp_path.glob("*.p*"), mount(tmp_path / "a.pt"):
        assert ckptfs.load(source).keys() == names
        assert_same(got := rebuilt(source), state)
        assert classes(got) == classes(state)


def test_strip_drops_keys_and_shortens_one(tmp_path):
    state = {"job": {"module.fc.w": np.ones(1), "log": [{3: np.ones(1)}]}, "step": 1}
    ckptfs.save(state, tmp_path / "a.pack")
    run("pack", tmp_path / "a.pack", tmp_path / "b.pack", "--strip=job.")
    for source, strip in ("a.pack", ["job.", "module."]), ("b.pack", "module."):
        with ckptfs.open(tmp_path / source, strip=strip) as checkpoint:
            paths = [checkpoint.key_path(name) for name in (*checkpoint, "step")]
        assert paths == [("fc.w",), ("log", 0, 3), ("step",)]
    with pytest.raises(KeyError):
        ckptfs.open(tmp_path / "a.pack").key_path("job")


def test_a_list_with_a_gap_keeps_its_places(tmp_path):
    ckptfs.save({"log": [{"a": 0}, {"a": 1}]}, tmp_path / "a.pack")
    assert rebuilt(tmp_path / "a.pack", exclude="log.0.*") == {"log": {1: {"a": 1}}}


def test_a_key_that_needs_code_is_opaque(tmp_path):
    key = pathlib.PurePosixPath("a.b")
    ckptfs.save({"v": {key: 1}}, tmp_path / "a.pack")
    write(tmp_path, {"a.pt": torch_zip(pickle.dumps({"v": {key: 1}}, 2))})
    for checkpoint in map(ckptfs.open, tmp_path.iterdir()):
        (name,) = checkpoint.value_names
        assert checkpoint.key_path(name) == ("v", ckptfs.Opaque(name[2:]))
        assert checkpoint.key_path(name, weights_only=False) == ("v", key)


@pytest.mark.torch
def test_the_reader_gives_the_planner_data_that_dcp_saves(tmp_path, mount):
    import torch
    import torch.distributed.checkpoint as dcp

    state = {"m": {"fc.weight": torch.ones(2)}, "o": {"state": {0: {"n": 1}}, "g": [{"lr": 0.5}]}}
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    dcp.save(state, storage_writer=ckptfs.dcp.Writer(tmp_path / "parts"))
    torch.save(state, tmp_path / "a.pt")
    ckptfs.save(state, tmp_path / "a.pack")
    run("pack", tmp_path / "dcp", tmp_path / "b.pack")
    want = dcp.FileSystemReader(tmp_path / "dcp").read_metadata().planner_data
    for source in *tmp_path.iterdir(), mount(tmp_path / "dcp"):
        assert dict(ckptfs.dcp.Reader(source).read_metadata().planner_data) == want
    assert ckptfs.open(tmp_path / "parts").key_path("o.g.0.lr") == ("o", "g", 0, "lr")


@pytest.mark.torch
def test_a_pack_holds_what_its_format_says(tmp_path):
    import torch

    state = {"state": {"fc.weight": {0: torch.ones(1)}}, "log": [{"a": 1}, {"a": (2,)}]}
    ckptfs.save(state | {"bn": torch.nn.BatchNorm1d(1, affine=False)}, tmp_path / "a.pack")
    pack = spec_reader.Pack(tmp_path / "a.pack")
    ordered = pickle.dumps(collections.OrderedDict(), 2).hex()
    assert pack.nestings["state.fc.weight.0"] == "ss+i"
    assert pack.nestings["log.1.a"] == "sls"
    assert pack.nestings["bn.running_var"] == f"s#1{{{ordered}}}s"
    assert pack.kinds == {"log.0.a": 1, "log.1.a": 2}
    assert pack.versions == {"bn.": '{"version": 2}'}


@pytest.mark.torch
def test_the_versions_of_modules_are_kept(tmp_path, mount):
    import torch

    normed = torch.nn.utils.spectral_norm(torch.nn.Linear(2, 2))
    state = torch.nn.Sequential(torch.nn.BatchNorm1d(2), normed).state_dict()
    want = {name and name + ".": it for name, it in state._metadata.items()}
    torch.save({"model": state}, tmp_path / "a.pt")
    ckptfs.save({"model": state}, tmp_path / "a.pack")
    run("pack", tmp_path / "a.pt", tmp_path / "b.pack", "--strip=model.")
    for source in *tmp_path.iterdir(), mount(tmp_path / "a.pt"):
        handle = ckptfs.open(source, strip="model.")._handle
        assert versions_of(ckptfs._core.versions(handle)) == want


@pytest.mark.torch
@pytest.mark.parametrize("saved_version", [1, 2])
def test_a_module_learns_which_version_was_saved(tmp_path, saved_version):
    import torch

    class Scale(torch.nn.Linear):
        """Version 1 stored its weight negated."""

        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata.get("version", 1) < 2:
                state[prefix + "weight"] = -state[prefix + "weight"]
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    old, want, got = (torch.nn.Sequential(Scale(2, 2)) for _ in range(3))
    old[0]._version = saved_version
    torch.save({"model": old.state_dict()}, tmp_path / "a.pt")
    ckptfs.save({"model": old}, tmp_path / "a.pack")
    want.load_state_dict(torch.load(tmp_path / "a.pt")["model"])
    for source in tmp_path.iterdir():
        ckptfs.load_into({"model": got}, source)
        assert_same(got.state_dict(), want.state_dict())
        got[0].reset_parameters()
