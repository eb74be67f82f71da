"""The writer's start-then-wait form. A pipe that nobody reads stands for a slow disk."""

import os

import numpy as np
import pytest
from gpu.harness import MARGIN, Buffer
from support import run

UNLIMITED, UNSTEADY = 1 << 40, 1


def upload(client, weights, allocators, offset=256):
    buffers = {}
    for i, (name, array) in enumerate(weights.arrays.items()):
        buffers[name] = Buffer(client, array.nbytes + 2 * MARGIN, allocators[i % len(allocators)])
        buffers[name].expect(array, offset)
        buffers[name].upload_expected()
    return buffers


def add(client, weights, buffers, path, compress=1, offset=256, steady=()):
    client("writer", path, compress)
    for name, buffer in buffers.items():
        described = weights.dtypes[name], weights.arrays[name].shape
        verb = "steady" if name in steady else "source"
        client(verb, name.encode(), buffer.number, offset, *described)


@pytest.mark.parametrize(
    ("allocators", "offset", "compress", "limit"),
    [
        (["plain"], 256, 1, UNLIMITED),
        (["plain", "host", "vmm"], 256, 0, UNLIMITED),
        (["host", "plain"], 8, 1, UNLIMITED),
        pytest.param(["plain"], 256, 1, 6 << 20, id="stress on a small bound"),
        (["plain"], 256, 1, 0),
    ],
)
def test_sources_may_change_once_copied(
    client, weights, tmp_path, allocators, offset, compress, limit
):
    buffers = upload(client, weights, allocators, offset)
    add(client, weights, buffers, tmp_path / "waited", compress, offset)
    client("finish")
    client("staging", limit)
    add(client, weights, buffers, tmp_path / "started", compress, offset, steady=["bf16"])
    client("start_writer")
    client("wait_copied", UNSTEADY)
    for name in "f16", "f32", "ids", "small7":
        buffers[name].wipe()
    assert int(client("wait_copied", 0)) <= limit
    buffers["bf16"].wipe()
    client("finish")
    assert (tmp_path / "started").read_bytes() == (tmp_path / "waited").read_bytes()
    run("diff", weights.path, tmp_path / "started")


def test_a_coded_snapshot_needs_no_disk_and_its_memory_is_used_again(client, weights, tmp_path):
    """The bound is less than the tensors' size."""
    array = np.tile(weights.arrays["bf16"][:1024].ravel(), 5)
    limit = 34 << 20
    assert array.nbytes > 1.15 * limit
    buffer = Buffer(client, array.nbytes)
    buffer.expect(array, 0)
    os.mkfifo(tmp_path / "pipe")
    client("staging", limit)
    for _ in range(2):
        buffer.upload_expected("queue")
        client.send("writer", tmp_path / "pipe", 1)
        with (tmp_path / "pipe").open("rb") as pipe:
            client.receive()
            client("source", b"w", buffer.number, 0, "BF16", array.shape)
            client("start_writer")
            assert int(client("wait_copied", 0)) == limit
            buffer.wipe()
            (tmp_path / "a.pack").write_bytes(pipe.read())
        client("finish")
        assert run("cat", tmp_path / "a.pack", "w").stdout == array.tobytes()
