"""
Seeded damage to valid ioctls. The daemon must stay up, and a call either fails with a message and
writes nothing, or does exactly what the damaged request says.
"""

import ctypes
import errno
import json
import os
import random

import numpy as np
import pytest
from gpu import ioctls
from gpu.harness import GUARD, Buffer, Client, Refused, environment, random_pieces
from gpu.ioctls import AddCall, LoadCall, Request, RunCall, call, opened
from gpu.models import Model

ROUNDS = int(os.environ.get("CKPTFS_MALFORMED_ROUNDS", 1500))
SIZE = 1 << 16
EDGES = [0, 1, 2, 3, 7, 30, 31, SIZE - 1, SIZE, 2**31, 2**32, 2**61, 2**62, 2**63 - 1, 2**63]
REFUSALS = {errno.EINVAL, errno.ENODEV, errno.ESTALE, errno.EFBIG, errno.ENOENT}


@pytest.fixture
def target(tmp_path, mount):
    """The model, its folder in a mount, and a buffer between two that nothing may touch."""
    shapes = {"a": ("F32", (9, 7, 5)), "b": ("BF16", (40, 30)), "c": ("U8", (999,))}
    model = Model(tmp_path / "model", shapes).save_safetensors()
    folder = mount(model.path, "keep_gpu", env=environment())
    with Client() as client:
        before, buffer, after = (Buffer(client, SIZE) for _ in range(3))
        yield model, folder, buffer
        before.check()
        after.check()
        client.reset()


def damage(chance, argument, words):
    """Changes a few of the argument's 64-bit words, mostly among those listed."""
    view = (ctypes.c_uint64 * (ctypes.sizeof(argument) // 8)).from_buffer(argument)
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        at = chance.choice(words) if chance.random() < 0.85 else chance.randrange(len(view))
        edge = chance.choice(EDGES)
        view[at] = chance.choice(
            [edge, -edge, view[at] + edge, view[at] - edge, view[at] ^ 1 << chance.randrange(64)]
        )


def words_of(*fields, count=1):
    return [field.offset // 8 + i for field in fields for i in range(count)]


def accepted(fd, *arguments):
    try:
        for argument in arguments:
            call(fd, argument)
    except Refused as refusal:
        assert refusal.errno in REFUSALS and refusal.strerror, refusal
        return False
    return True


def settle(buffer):
    buffer.check()
    if buffer.wanted.any():
        buffer.expected[:], buffer.wanted[:] = GUARD, False
        buffer.wipe()


@pytest.mark.slow
def test_load(target):
    model, folder, buffer = target
    data = model.arrays["b"][3:37, 4:21].reshape(-1).view("u1")
    chance, outcomes = random.Random(1), []
    words = words_of(LoadCall.offset, LoadCall.length, LoadCall.flags)
    words.append(words_of(LoadCall.offset)[0] - 1)
    with opened(folder / "chunks" / "b" / "3:37,4:21") as fd:
        for _ in range(ROUNDS):
            load = LoadCall(buffer=ioctls.place(buffer, 100), offset=33, length=700)
            damage(chance, load, words)
            outcomes.append(accepted(fd, load))
            if outcomes[-1]:
                assert load.offset + load.length <= data.size or not load.length
                buffer.expect(data[load.offset : load.offset + load.length], load.buffer.offset)
            settle(buffer)
    assert ROUNDS / 20 < sum(outcomes) < ROUNDS


def expect_request(buffer, array, request):
    """Raises if the request leaves its tensor or its buffer, or writes a byte twice."""
    terms = list(zip(request.start, request.size, array.shape, strict=False))
    assert all(start >= 0 and 0 <= size <= n - start for start, size, n in terms)
    part = array[tuple(slice(start, start + size) for start, size, _ in terms)]
    strides = [step if n > 1 else 0 for step, n in zip(request.strides, part.shape, strict=False)]
    buffer.expect(part, request.buffer.offset, strides if request.flags else None)
    assert np.count_nonzero(buffer.wanted) == part.nbytes


@pytest.mark.slow
def test_add_and_run(target):
    model, folder, buffer = target
    tensors = json.loads((folder / "manifest.json").read_bytes())["tensors"]
    arrays = {tensor["id"]: model.arrays[name] for name, tensor in tensors.items()}
    chance, outcomes = random.Random(2), []
    words = words_of(Request.start, Request.size, Request.strides, count=3)
    words += [*words_of(Request.tensor, Request.dtype), words_of(Request.tensor)[0] - 1]
    with opened(folder) as fd:
        for _ in range(ROUNDS):
            request = ioctls.requests(folder, random_pieces(chance, model, 1), buffer, [1024])[0]
            add, run = AddCall(count=1), RunCall()
            if chance.random() < 0.85:
                damage(chance, request, words)
            elif chance.random() < 0.5:
                damage(chance, run, words_of(RunCall.flags))
            else:
                add.count = chance.choice([31, 2**31, 2**32 - 1])
            add.requests[0] = request
            outcomes.append(accepted(fd, add, run))
            if outcomes[-1]:
                expect_request(buffer, arrays[request.tensor], request)
            settle(buffer)
    assert ROUNDS / 20 < sum(outcomes) < ROUNDS


def test_noise_on_every_kind_of_handle(target):
    _, folder, buffer = target
    chance = random.Random(3)
    sizes = [0, 1, 32, 64, 16383, *map(ctypes.sizeof, [LoadCall, AddCall, RunCall])]
    for name in [".", "tensors", "tensors/a", "chunks/a", "chunks/a/:", "summary", "npy/a.npy"]:
        with opened(folder / name) as fd:
            for _ in range(ROUNDS // 3):
                size = chance.choice(sizes)
                noise = chance.randbytes(size) if chance.random() < 0.5 else b""
                number = ioctls.command(chance.randrange(12), size, chance.choice([0, 1, 2, 3, 3]))
                ioctls.libc.ioctl(fd, number, ctypes.create_string_buffer(noise, size + 1))
    buffer.check()
    assert "manifest.json" in os.listdir(folder)
    assert (folder / "tensors" / "c").read_bytes() == target[0].arrays["c"].tobytes()
