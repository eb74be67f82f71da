"""The kernels give the bytes that the processor gives, and no frame leads them astray."""

import errno
import random
import shutil

import numpy as np
import pytest
from gpu.harness import (
    MARGIN,
    Buffer,
    Load,
    Piece,
    Refused,
    Way,
    environment,
    random_pieces,
    status,
    whole,
)
from pack import spec_reader
from pack.helpers import craft_frame
from support import run, sha256, wait_until

CASTS = {"BF16": "u2", "F16": "u2", "F32": "u4"}


def pieces_of(weights, seed, count=12):
    return whole(weights) + random_pieces(random.Random(seed), weights, count)


@pytest.mark.parametrize("allocator", ["plain", "vmm"])
def test_random_boxes_and_strides(client, weights, coded, reach, allocator):
    client.open(reach(coded))
    report = Load(client, pieces_of(weights, allocator, 30), allocator=allocator).verify()
    assert Way.GPU_DECODED in report.ways
    assert "decoded on the GPU" in report.way


def test_the_processor_decodes_the_same(client, weights, coded, reach):
    client.open(reach(coded))
    assert not Load(client, pieces_of(weights, 1), allocator="host").verify().ways & Way.GPU_DECODED


def test_destinations_at_any_address(client, weights, coded):
    client.open(coded)
    for offset in 1, 2, 4, 8, 16:
        load, buffer = Load(client), Buffer(client, weights.arrays["bf16"].nbytes + 2 * MARGIN)
        buffer.expect(weights.arrays["bf16"], 256 + offset)
        load.add([Piece("bf16", weights.arrays["bf16"])], buffer, [256 + offset])
        load.verify()
        buffer.free()


@pytest.mark.parametrize("shown", [{}, {"dtype": "F16"}])
@pytest.mark.parametrize("compressed", [False, True])
def test_casts_keep_every_bit_of_the_processors(client, weights, coded, compressed, shown):
    """NaNs and denormals too, which other programs need not cast alike."""
    client.open(coded if compressed else weights.path, **shown)
    pieces = [
        Piece(name, np.zeros(weights.arrays[name].shape, held), dtype=target)
        for name in ["bf16", "f16", "f32"]
        for target, held in CASTS.items()
    ]
    found = []
    for allocator in "host", "plain":
        load = Load(client, pieces, allocator=allocator)
        load.run()
        found.append(sha256(load.buffers[0].read().tobytes()))
    assert found[0] == found[1]


@pytest.mark.parametrize(("at", "byte"), [(0, 1), (1, 4), (6, 1), (21, 0xFF), (32800, 0xFF)])
def test_a_crafted_frame_is_an_error(client, weights, coded, tmp_path, at, byte):
    pack = shutil.copy(coded, tmp_path / "crafted.pack")
    craft_frame(pack, 40, at, byte)
    client.open(pack)
    load = Load(client, whole(weights))
    with pytest.raises(Refused, match=r"frame 40 at .* cannot be decompressed") as refusal:
        load.run()
    assert refusal.value.errno == errno.EBADMSG
    load.buffers[0].check_guards()


def test_crafted_frames_that_are_sound_decode_alike(client, weights, coded, tmp_path):
    """Their symbols and final padding are bytes that no writer leaves there."""
    pack = shutil.copy(coded, tmp_path / "crafted.pack")
    for number, at in (3, 8), (3, -1), (4, -16):
        craft_frame(pack, number, at, 0xFF)
    client.open(pack)
    loads = [Load(client, whole(weights), n, allocator=a) for n, a in enumerate(["host", "plain"])]
    for load in loads:
        load.run()
    assert np.array_equal(loads[0].buffers[0].read(), loads[1].buffers[0].read())


@pytest.mark.parametrize("options", [["keep_gpu"], []])
@pytest.mark.parametrize("kind", ["safetensors", "compressed"])
def test_a_warm_model_is_held_and_uploaded_coded(client, weights, coded, serve, kind, options):
    _, folder = serve(*options, of=weights)
    folder = folder if kind == "safetensors" else folder.with_name(coded.name)
    run("warm", folder)
    before = status(folder)
    assert before["held"] < 0.8 * weights.nbytes
    client.open(folder)
    # Without keep_gpu, only a load this large is worth the daemon's making a context.
    report = Load(client, whole(weights) * 5 + pieces_of(weights, kind)).verify()
    assert report.ways == Way.IPC | Way.GPU_DECODED
    Load(client, pieces_of(weights, kind), allocator="host").verify()
    after = status(folder)
    assert all(after[key] == before[key] for key in ["disk_bytes", "page_cache_bytes", "held"])


def test_an_idle_daemon_codes_its_cache_as_it_grows(client, weights, store, mount):
    folder = mount(store, "keep_gpu", "io=direct", env=environment()) / weights.path.name
    client.open(folder)
    array = weights.arrays["bf16"]
    for box in (slice(0, 700), slice(0, 1000)), (slice(0, 1204), slice(0, 4099)):
        Load(client, [Piece("bf16", array[box], box)]).verify()
        wait_until(lambda: status(folder)["cached"] % (4 << 20))
    wait_until(lambda: status(folder)["cached"] < 0.75 * array.nbytes)
    before = status(folder)["disk_bytes"]
    assert Way.GPU_DECODED in Load(client, [Piece("bf16", array)]).verify().ways
    assert status(folder)["disk_bytes"] == before


def test_a_gpu_writes_the_file_that_the_processor_writes(client, weights, tmp_path):
    for allocator, offset in ("host", 256), ("plain", 256), ("vmm", MARGIN):
        client("writer", tmp_path / allocator, 1)
        for name, array in weights.arrays.items():
            buffer = Buffer(client, array.nbytes + 2 * MARGIN, allocator)
            buffer.expect(array, offset)
            buffer.upload_expected()
            dtype = weights.dtypes[name]
            client("source", name.encode(), buffer.number, offset, dtype, array.shape)
        client("finish")
    assert len({sha256(path.read_bytes()) for path in tmp_path.iterdir()}) == 1
    assert set(spec_reader.Pack(tmp_path / "plain").codecs) == {0, 1, 2}
    found = spec_reader.read(tmp_path / "plain")[0]
    assert all(found[name][2] == array.tobytes() for name, array in weights.arrays.items())
