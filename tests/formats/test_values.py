"""Entries that are not tensors, as text."""

import argparse
import collections
import json
import math
import pickle
import random
import struct

import pytest
from formats.craft import contents, tensor, torch_zip, write
from support import run


class Node:
    pass


class Settings(dict):
    pass


def saved(tmp_path, value, protocol=2):
    return write(tmp_path, {"a.pt": torch_zip(pickle.dumps(value, protocol))}) / "a.pt"


def text(path, name):
    return run("cat", path, "--", name).stdout.decode().removesuffix("\n")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_is_json(tmp_path, protocol):
    rng = random.Random(protocol)
    value = [None, True, False, "", 'é"\\\n\0\x1b😀', "long" * 40_000, 1.0, -0.0, 1e22, math.inf]
    value += [sign * 2**bits + more for sign in (1, -1) for bits in range(200) for more in (-1, 0)]
    floats = struct.unpack("3000d", rng.randbytes(24_000))
    value += [x for x in floats if not math.isnan(x)]
    found = json.loads(text(saved(tmp_path, {"v": value}, protocol), "v"))
    assert list(map(repr, found)) == list(map(repr, value))


@pytest.mark.parametrize("protocol", [2, 4])
def test_other_values_are_readable(tmp_path, protocol):
    args = argparse.Namespace(lr=0.5, by={1: (2, 3)}, order=collections.OrderedDict(a=None))
    path = saved(tmp_path, {"args": args, "bytes": b'a"\xff', "set": {7}}, protocol)
    state = '{"lr": 0.5, "by": {"1": [2, 3]}, "order": {"a": null}}'
    assert text(path, "args") == f"argparse.Namespace() {state}"
    assert text(path, "bytes") == r'b"a\x22\xff"'
    assert text(path, "set") == "[7]"


def test_subclasses_of_dict_are_flattened(tmp_path):
    path = saved(tmp_path, {"a": Settings(b=1), "c": collections.defaultdict(list, {2: "x"})})
    assert (text(path, "a.b"), text(path, "c.2")) == ("1", '"x"')


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_counter_is_flattened(tmp_path, protocol):
    path = saved(tmp_path, {"milestones": collections.Counter([30, 80, 80])}, protocol)
    assert (text(path, "milestones.30"), text(path, "milestones.80")) == ("1", "2")


def test_objects_that_link_to_each_other_are_cut_short(tmp_path):
    nodes = [Node() for _ in range(30)]
    for node in nodes:
        node.links = list(nodes)
    path = saved(tmp_path, {"graph": nodes[0], "step": 3})
    assert text(path, "step") == "3"
    assert 'Node() {"links": [cycle(3),' in text(path, "graph")


def test_big_endian_storage(tmp_path):
    data = torch_zip({"w": tensor([2], storage="Int")}, struct.pack(">2i", 1, -2), byteorder="big")
    assert contents(write(tmp_path, {"a.pt": data}) / "a.pt") == {"w": struct.pack("<2i", 1, -2)}
