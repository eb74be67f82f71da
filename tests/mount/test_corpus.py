"""Checkpoints from the real writers, through a real mount."""

import itertools
import math
import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mount.kit import VIEWS, box_name, manifest, names, opened, read_direct, read_mapped
from support import CASES, CORPUS, corpus_case, mounted, sha256


def find(point, name):
    """A file such as model.safetensors makes its folder the checkpoint."""
    path, expected = corpus_case(name)
    shown = point / path.relative_to(CORPUS)
    return shown if shown.exists() else shown.parent, expected


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    point = tmp_path_factory.mktemp("corpus") / "mount"
    with mounted(CORPUS, point):
        yield point


@pytest.fixture(params=CASES)
def case(request, corpus):
    """The checkpoint's directory, and each tensor's file name with what is expected of it."""
    checkpoint, expected = find(corpus, request.param)
    shown = manifest(checkpoint)["tensors"]
    assert shown.keys() == expected["tensors"].keys()
    return checkpoint, {shown[name]["file"]: want for name, want in expected["tensors"].items()}


def test_whole_tensors_by_every_way_of_reading(case):
    checkpoint, tensors = case
    assert names(checkpoint) >= VIEWS
    assert names(checkpoint / "tensors") == names(checkpoint / "stats") == tensors.keys()
    for file, want in tensors.items():
        path = checkpoint / "tensors" / file
        data = read_direct(path)
        assert sha256(data) == want["sha256"]
        assert path.stat().st_size == len(data)
        if data:
            assert read_mapped(path, mmap.MAP_SHARED) == data
            assert read_mapped(checkpoint / "chunks" / file / ":", mmap.MAP_PRIVATE) == data
            assert read_mapped(path, mmap.MAP_SHARED, os.O_DIRECT) == data
        assert path.read_bytes() == data


def test_stored_chunks(case):
    checkpoint, tensors = case
    for file, want in tensors.items():
        folder = checkpoint / "chunks" / file
        stored = [chunk for chunk in want["chunks"] if all(chunk["sizes"])]
        assert {name: sha256((folder / name).read_bytes()) for name in names(folder)} == {
            box_name(chunk["offsets"], chunk["sizes"]): chunk["sha256"] for chunk in stored
        }


def test_random_boxes_at_odd_offsets(case):
    checkpoint, tensors = case
    rng = random.Random(1)
    for file, want in tensors.items():
        whole, shape = (checkpoint / "tensors" / file).read_bytes(), want["shape"]
        assert sha256(whole) == want["sha256"]
        if len(whole) < max(math.prod(shape), 1):  # no values, or several in a byte
            continue
        cells = np.frombuffer(whole, np.uint8).reshape(*shape, -1)
        for _ in range(4):
            ends = [sorted(rng.choices(range(size + 1), k=2)) for size in shape]
            path = checkpoint / "chunks" / file / (",".join(f"{a}:{b}" for a, b in ends) or ":")
            part = cells[tuple(itertools.starmap(slice, ends))].tobytes()
            offset, length = rng.randrange(len(part) + 3), rng.randrange(1, len(part) + 3)
            assert read_direct(path, offset, length) == part[offset : offset + length]
            assert path.read_bytes() == part


@pytest.mark.parametrize("name", CASES)
def test_values_and_blobs(corpus, name):
    checkpoint, expected = find(corpus, name)
    shown, wanted = manifest(checkpoint)["values"], expected.get("blobs", {})
    assert shown.keys() == wanted.keys()
    assert names(checkpoint / "values") == {value["file"] for value in shown.values()}
    for key, want in wanted.items():
        text, blob = (checkpoint / view / shown[key]["file"] for view in ("values", "blobs"))
        assert text.stat().st_size == len(text.read_bytes()) > 0
        if want["repr"].isdigit():
            assert text.read_text().strip() == want["repr"]
        assert blob.exists() == shown[key]["blob"]
        if want["sha256"]:
            assert sha256(blob.read_bytes()) == want["sha256"]


def test_parallel_readers_of_checkpoints_not_yet_open(mount):
    point = mount(CORPUS)

    def check(name):
        checkpoint, expected = find(point, name)
        for key, tensor in manifest(checkpoint)["tensors"].items():
            with opened(checkpoint / "tensors" / tensor["file"]) as fd:
                pieces = iter(lambda fd=fd: os.read(fd, 1001), b"")
                assert sha256(b"".join(pieces)) == expected["tensors"][key]["sha256"]

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(check, random.Random(2).sample(CASES * 3, 3 * len(CASES))))
