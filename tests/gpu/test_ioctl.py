"""The ioctls, from a caller without the library."""

import errno
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu import ioctls
from gpu.harness import MARGIN, MIB, Buffer, Piece, Refused, lay_out, random_pieces, whole
from gpu.ioctls import LoadCall, RunCall, call, opened, place
from gpu.models import cast
from support import wait_until


def check_range(client, file, data, offset, length):
    wanted = np.frombuffer(data, "u1")[offset : offset + length]
    buffer = Buffer(client, length + 2 * MARGIN)
    buffer.expect(wanted, MARGIN - 1)
    with opened(file) as fd:
        load = LoadCall(buffer=place(buffer, MARGIN - 1), offset=offset, length=length)
        assert call(fd, load).bytes == length
    buffer.check()
    buffer.free()


@pytest.mark.parametrize(
    ("file", "name", "box"),
    [
        ("tensors/wide", "wide", np.s_[:]),
        ("chunks/wide/7:1100,1000:3001", "wide", np.s_[7:1100, 1000:3001]),
        ("chunks/conv/3:50,1:40,2:4", "conv", np.s_[3:50, 1:40, 2:4]),
    ],
)
@pytest.mark.parametrize("source", ["model", "tiled.pack"])
@pytest.mark.usefixtures("packs")
def test_load_of_odd_ranges(client, model, store_mount, source, file, name, box):
    data = model.arrays[name][box].tobytes()
    chance = random.Random(file)
    ends = [(0, len(data)), (1, 2), (len(data) - 1, len(data)), (5, 5)]
    ends += [sorted(chance.sample(range(len(data)), 2)) for _ in range(5)]
    for begin, end in ends:
        check_range(client, store_mount / source / file, data, begin, end - begin)


def test_load_of_a_cast_file_may_split_an_element(client, model, serve):
    _, folder = serve("dtype=BF16", "keep_gpu")
    data = cast(model.arrays["tall"], "F32", "BF16").tobytes()
    for offset, length in [(0, len(data)), (1, 1), (3, 2), (12_345, 2_200_000)]:
        check_range(client, folder / "tensors" / "tall", data, offset, length)


def test_add_and_run(client, model, store_mount):
    folder = store_mount / model.path.name
    pieces = whole(model) + random_pieces(random.Random(2), model, 35)
    pieces.append(Piece("tall", cast(model.arrays["tall"], "F32", "F16"), dtype="F16"))
    buffer, offsets = lay_out(client, pieces)
    with opened(folder) as fd:
        ioctls.add(fd, ioctls.requests(folder, pieces, buffer, offsets))
        assert call(fd, RunCall()).bytes == sum(piece.array.nbytes for piece in pieces)
        buffer.check()
        assert call(fd, RunCall()).bytes == 0


def test_identical_requests_run_once(client, model, store_mount):
    folder = store_mount / model.path.name
    pieces = [Piece("conv", model.arrays["conv"])]
    buffer, offsets = lay_out(client, pieces)
    with opened(folder) as fd:
        ioctls.add(fd, 3 * ioctls.requests(folder, pieces, buffer, offsets))
        assert call(fd, RunCall()).bytes == pieces[0].array.nbytes
    buffer.check()


def test_the_allocation_bounds_a_request(client, model, store_mount):
    folder = store_mount / model.path.name
    piece = Piece("conv", model.arrays["conv"])
    buffer = Buffer(client, 4 * MIB)
    last = 4 * MIB - piece.array.nbytes
    with opened(folder) as fd:
        ioctls.add(fd, ioctls.requests(folder, [piece, piece], buffer, [0, last + 4]))
        with pytest.raises(Refused, match="conv") as refusal:
            call(fd, RunCall())
        assert (refusal.value.errno, refusal.value.request) == (errno.EINVAL, 1)
        buffer.check()
        ioctls.add(fd, ioctls.requests(folder, [piece], buffer, [last]))
        call(fd, RunCall())
    buffer.expect(piece.array, last)
    buffer.check()


def test_each_allocation_is_a_place_of_its_own(client, model, store_mount):
    folder = store_mount / model.path.name
    piece = Piece("conv", model.arrays["conv"])
    buffers = [Buffer(client, 4 * MIB) for _ in range(3)]
    requests = [ioctls.requests(folder, [piece], buffer, [0])[0] for buffer in buffers]
    with opened(folder) as fd:
        ioctls.add(fd, requests)
        assert call(fd, RunCall()).bytes == 3 * piece.array.nbytes
        requests[2].buffer.offset = 4 * MIB - piece.array.nbytes + 4
        ioctls.add(fd, requests)
        with pytest.raises(Refused, match="do not fit") as refusal:
            call(fd, RunCall())
        assert (refusal.value.errno, refusal.value.request) == (errno.EINVAL, 2)
    for buffer in buffers:
        buffer.expect(piece.array, 0)
        buffer.check()


@pytest.fixture
def handled_signal():
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    yield signal.SIGUSR1
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("code", [errno.EINTR, errno.ECANCELED], ids=os.strerror)
def test_a_stopped_run_can_be_made_again(client, model, serve, slow, handled_signal, code):
    _, folder = serve(*slow.mount_options, "keep_gpu", env=slow.env)
    buffer, offsets = lay_out(client, whole(model))
    requests = ioctls.requests(folder, whole(model), buffer, offsets)
    with opened(folder) as fd, ThreadPoolExecutor(1) as caller:
        ioctls.add(fd, requests)
        thread = caller.submit(threading.get_ident).result()
        slow.begin()
        running = caller.submit(call, fd, RunCall())
        wait_until(lambda: ioctls.progress(fd)[0])
        assert ioctls.progress(fd)[1] == model.nbytes
        if code == errno.EINTR:
            signal.pthread_kill(thread, handled_signal)
        else:
            ioctls.cancel(fd)
        assert running.exception().errno == code
        slow.end()
        buffer.check_guards()
        buffer.wipe()
        if code == errno.ECANCELED:
            ioctls.add(fd, requests)
        call(fd, RunCall())
    buffer.check()
