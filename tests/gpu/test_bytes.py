"""The library puts the right bytes, and no others, into device memory."""

import errno
import math
import random
import re

import numpy as np
import pytest
from formats.craft import Chunk, dcp, write
from gpu.harness import (
    GUARD,
    MARGIN,
    Buffer,
    Load,
    Piece,
    Refused,
    Way,
    environment,
    load_whole,
    random_pieces,
    sliced,
    whole,
)
from gpu.models import Model, cast
from support import CASES, CORPUS, corpus_case, run, sha256

DEVICE_ALLOCATORS = ["plain", "vmm", "pool"]
ALL = slice(None)


@pytest.mark.parametrize("allocator", DEVICE_ALLOCATORS)
def test_whole_model_and_the_way_taken(client, model, reach, allocator):
    path = reach(model.path)
    report = load_whole(client, path, model, allocator=allocator)
    through_mount = Way.IPC if allocator == "plain" else Way.BOUNCE
    assert report.ways == (Way.LOCAL if path == model.path else through_mount)
    assert report.way and not report.fallback


@pytest.mark.parametrize("allocator", DEVICE_ALLOCATORS)
def test_random_boxes_and_strides(client, model, reach, allocator):
    client.open(reach(model.path))
    Load(client, random_pieces(random.Random(allocator), model, 40), allocator=allocator).verify()


@pytest.mark.parametrize("allocator", ["plain", "vmm"])
def test_transposed_sources_and_destinations(client, model, permuted, reach, allocator):
    client.open(reach(permuted.path))
    pieces = whole(permuted) + random_pieces(random.Random(1), permuted, 12)
    pieces.append(Piece("transposed", permuted.arrays["transposed"], strides=[2, 2 * 1531]))
    Load(client, pieces, allocator=allocator).verify()
    client.open(reach(model.path))
    pieces = [Piece("wide", model.arrays["wide"], strides=[2, 2 * 1201 + 6])]
    Load(client, pieces, allocator=allocator).verify()


def test_destinations_that_interleave(client, model, reach):
    """Column blocks of one fused weight: each lies in the gaps of the others."""
    client.open(reach(model.path))
    widths = [1, 63, 64, 1000]
    pitch = 2 * sum(widths) + 2
    buffer = Buffer(client, 1201 * pitch + 2 * MARGIN)
    pieces = [sliced(model, "wide", (ALL, slice(n, 2 * n)), [pitch, 2]) for n in widths]
    offsets = [MARGIN + 2 * sum(widths[:i]) for i in range(len(widths))]
    for piece, offset in zip(pieces, offsets, strict=True):
        buffer.expect(piece.array, offset, piece.strides)
    load = Load(client)
    load.add(pieces, buffer, offsets)
    load.verify()


@pytest.mark.parametrize("allocator", ["plain", "pool"])
def test_casts(client, model, reach, allocator):
    client.open(reach(model.path))
    pieces = [
        Piece(name, cast(model.arrays[name], model.dtypes[name], target), dtype=target)
        for name in ["tall", "experts"]
        for target in ["BF16", "F16", "F32", "F64"]
    ]
    box = slice(5, 60_000), slice(2, 17)
    narrow = cast(model.arrays["tall"][box], "F32", "BF16")
    pieces.append(Piece("tall", narrow, box, [64, 2], "BF16"))
    Load(client, pieces, allocator=allocator).verify()


@pytest.mark.parametrize("kind", ["plain", "tiled", "compressed"])
def test_packs(client, model, packs, reach, kind):
    client.open(reach(packs[kind]))
    Load(client, whole(model) + random_pieces(random.Random(kind), model, 12)).verify()
    packs[kind].read_bytes()  # from the page cache, blocks go in halves
    Load(client, whole(model)).verify()


@pytest.mark.parametrize("kind", ["safetensors", "plain", "tiled"])
def test_strips_that_mix_casts_with_unchanged_rows(client, model, packs, reach, keep_cached, kind):
    """A cached block that is mostly cast passes through one small buffer, its other copies too."""
    keep_cached(path := packs.get(kind, model.path))
    client.open(reach(path))
    tall = model.arrays["tall"]
    pieces = [Piece("tall", cast(tall, "F32", "F64"), dtype="F64"), Piece("tall", tall)]
    Load(client, pieces).verify()


@pytest.mark.parametrize("allocator", ["plain", "host"])
@pytest.mark.parametrize("strides", [None, [4099 * 2, 2]])
def test_cached_columns_are_read_exactly(client, model, reach, keep_cached, allocator, strides):
    keep_cached(model.path)
    client.open(reach(model.path))
    piece = sliced(model, "wide", (slice(0, 400), slice(1001, 2500)), strides)
    report = Load(client, [piece], allocator=allocator).verify()
    if report.ways in (Way.LOCAL, Way.IPC):
        assert report.page_cache == piece.array.nbytes


@pytest.mark.parametrize("through_mount", [False, True])
def test_corpus(client, mount, through_mount):
    root = mount(CORPUS, "keep_gpu", env=environment()) if through_mount else CORPUS
    for case in CASES:
        path, expected = corpus_case(case)
        path = root / path.relative_to(CORPUS)
        # In a mount, a folder stands for the one safetensors file in it.
        client.open(path if path.exists() else path.parent)
        pieces = []
        for name, tensor in expected["tensors"].items():
            bits = int(re.search(r"\d+|$", tensor["dtype"])[0] or 8)
            pieces.append(Piece(name, np.zeros(math.prod(tensor["shape"]) * bits // 8, "u1")))
        load = Load(client, pieces)
        load.run()
        buffer = load.buffers[0]
        buffer.check_guards()
        found = buffer.read()[buffer.wanted].tobytes()
        for piece in pieces:
            data, found = found[: piece.array.size], found[piece.array.size :]
            assert sha256(data) == expected["tensors"][piece.name]["sha256"], (case, piece.name)
        client.reset()


def test_hundreds_of_allocations_of_every_kind_in_one_load(client, model, reach):
    client.open(reach(model.path))
    load = Load(client)
    for row in range(400):
        allocator = ["vmm", "pool", "host"][row % 3] if row % 20 == 0 else "plain"
        load.place([sliced(model, "wide", (slice(3 * row, 3 * row + 2), ALL))], allocator=allocator)
    assert load.run().bytes == 400 * 2 * 4099 * 2
    load.check()


def test_thousands_of_tiny_tensors(client, store, reach):
    shapes = {f"t{i}": ("BF16", (1 + i % 300,)) for i in range(3000)}
    tiny = Model(store / "tiny", shapes)
    if not tiny.path.exists():
        tiny.save_safetensors()
    load_whole(client, reach(tiny.path), tiny)


@pytest.mark.parametrize("named_stream", [False, True])
@pytest.mark.parametrize("allocator", DEVICE_ALLOCATORS)
def test_a_load_comes_after_queued_work(client, model, reach, allocator, named_stream):
    client.open(reach(model.path))
    load = Load(client, [Piece("conv", model.arrays["conv"])], allocator=allocator)
    if named_stream:
        client("after_stream", load.number, 0)
    load.buffers[0].wipe("queue")
    load.run()
    load.check()


@pytest.fixture(scope="session")
def holed(store):
    return write(store / "holed", dcp(8, Chunk(0, 3), Chunk(4, 4)))


def test_a_hole_is_found_before_the_first_copy_of_any_way(client, holed, reach):
    client.open(reach(holed))
    load = Load(client, [Piece("w", np.zeros(3, "u1"), (slice(0, 3),))])
    load.place([Piece("w", np.zeros(8, "u1"))], allocator="vmm")
    with pytest.raises(Refused, match="leave a hole") as refusal:
        load.run()
    assert refusal.value.request == 1
    assert all((buffer.read() == GUARD).all() for buffer in load.buffers)


def test_a_destination_past_its_allocation_is_refused(client, model, reach):
    client.open(reach(model.path))
    buffer = Buffer(client, 2 << 20)
    load = Load(client)
    with pytest.raises(Refused) as refusal:
        load.add([Piece("conv", model.arrays["conv"])], buffer, [(2 << 20) - 4096])
        load.run()
    assert refusal.value.errno == errno.EINVAL
    assert "conv" in refusal.value.strerror
    assert (buffer.read() == GUARD).all()


@pytest.mark.parametrize("compress", [0, 1])
@pytest.mark.parametrize("allocator", DEVICE_ALLOCATORS)
def test_saving_from_the_device(client, model, tmp_path, allocator, compress):
    pack = tmp_path / "saved.pack"
    client("writer", pack, compress)
    for name, array in model.arrays.items():
        buffer = Buffer(client, array.nbytes + 2 * MARGIN, allocator)
        buffer.expect(array, MARGIN)
        buffer.upload_expected("queue")
        client("source", name.encode(), buffer.number, MARGIN, model.dtypes[name], array.shape)
    client("finish")
    for name, array in model.arrays.items():
        assert sha256(run("cat", pack, name).stdout) == sha256(array.tobytes()), name
    pack.unlink()
