"""Lazy tensors, fill, stream, errors and processes: all that works without PyTorch."""

import errno
import gc
import json
import os
import random
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import ckptfs
import numpy as np
import pytest
from python.helpers import python
from safetensors.numpy import save_file
from support import CASES, corpus_case, sha256, wait_until


@pytest.fixture
def saved(tmp_path):
    """A file that the safetensors library wrote, and its arrays."""
    rng = np.random.default_rng(1)
    arrays = {f"t{i:02}": rng.standard_normal((9, 7, 50 + i), np.float32) for i in range(20)}
    save_file(arrays, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors", arrays


@pytest.fixture
def endless(tmp_path):
    """A sparse checkpoint, and requests that would keep a load busy for minutes."""
    count, size = 4096, 256 << 20
    header = {
        f"t{i}": {"dtype": "U8", "shape": [size], "data_offsets": [i * size, (i + 1) * size]}
        for i in range(count)
    }
    text = json.dumps(header).encode()
    with open(tmp_path / "sparse.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + count * size)
    checkpoint = ckptfs.open(tmp_path / "sparse.safetensors", io="direct")
    target = np.ones(size, np.uint8)
    return [
        (it[: size - i], target[: size - i]) for i, it in enumerate(checkpoint.values())
    ], target


def same(got, want):
    return got.keys() == want.keys() and all(np.array_equal(got[k], want[k]) for k in want)


@pytest.mark.parametrize("case", CASES)
def test_corpus(case):
    path, expected = corpus_case(case)
    with ckptfs.open(path) as checkpoint:
        assert checkpoint.format == expected["format"]
        assert set(checkpoint) == set(expected["tensors"])
        for name, want in expected["tensors"].items():
            tensor = checkpoint[name]
            assert (tensor.dtype, list(tensor.shape)) == (want["dtype"], want["shape"])
            assert sha256(tensor.tobytes()) == want["sha256"]


def test_slices_agree_with_numpy(saved):
    path, arrays = saved
    rng, checkpoint = random.Random(2), ckptfs.open(path)

    def term(extent):
        ends = [None, *range(-extent - 2, extent + 3)]
        if extent and rng.random() < 0.25:
            return rng.randrange(-extent, extent)
        return slice(rng.choice(ends), rng.choice(ends))

    for _ in range(300):
        lazy, array = checkpoint["t03"], arrays["t03"]
        for _ in range(rng.randint(1, 2)):
            count = rng.randint(0, array.ndim)
            if rng.random() < 0.5:
                key = tuple(map(term, array.shape[:count]))
            else:
                key = (..., *map(term, array.shape[array.ndim - count :]))
            lazy, array = lazy[key], np.asarray(array[key])
        assert (lazy.shape, lazy.nbytes) == (array.shape, array.nbytes)
        assert np.array_equal(np.asarray(lazy), array)
    assert np.array_equal(checkpoint["t03"].shard(2, 3, dim=1), arrays["t03"][:, 6:])


@pytest.mark.parametrize("key", [9, -10, True, (0, 0, 0, 0), slice(None, None, 2)])
def test_bad_index(saved, key):
    with pytest.raises(IndexError):
        ckptfs.open(saved[0])["t00"][key]


def test_fill_writes_only_its_views(saved):
    path, arrays = saved
    one, other = ckptfs.open(path), ckptfs.open(path)
    got, want, buffer = np.full((40, 60), 7.0), np.full((40, 60), 7.0), bytearray(4 * 52)
    ckptfs.fill(
        [
            (one["t00"][1:5, 3, 10:30], got[:4, 0:40:2]),
            (other["t01"][2, :, :9], got[10:19, 5:12].T),
            (one["t02"][8, 6], buffer),
        ]
    )
    want[:4, 0:40:2], want[10:19, 5:12] = arrays["t00"][1:5, 3, 10:30], arrays["t01"][2, :, :9].T
    assert np.array_equal(got, want)
    assert buffer == arrays["t02"][8, 6].tobytes()


def test_fill_refuses_before_writing(saved):
    row, good = ckptfs.open(saved[0])["t00"][0, 0], np.zeros(50, np.float32)
    for bad, message in [
        (np.zeros(49, np.float32), r"'t00'.*\[50\].*\[49\]"),
        (np.zeros(50, np.int32), "'t00'.*F32.*int32"),
        (np.zeros(50, ">f4"), "'t00'.*>f4"),
        (np.zeros(50, np.float32)[::-1], "t00"),
        (np.frombuffer(bytes(200), np.float32), "'t00'.*read-only"),
        (bytearray(199), "200 bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            ckptfs.fill([(row, good), (row, bad), (row, good)])
        assert not good.any()


def test_the_last_request_for_a_destination_wins(saved):
    path, arrays = saved
    rows, target = ckptfs.open(path)["t00"][0], np.zeros(50, np.float32)
    ckptfs.fill([(rows[i], target[:]) for i in (6, 0, 3)])
    assert np.array_equal(target, arrays["t00"][0, 3])


def test_options(saved):
    path, arrays = saved
    got = ckptfs.load(
        path,
        framework="numpy",
        select=["t01", "t1*"],
        exclude="t1[1-9]",
        strip="t",
        dtype=np.float16,
        keep="t10",
        threads=2,
        block_size="8K",
    )
    assert same(got, {"01": arrays["t01"].astype(np.float16), "10": arrays["t10"]})
    assert (got["01"].dtype, got["10"].dtype) == (np.float16, np.float32)


def test_errors_carry_the_library_message(saved, tmp_path):
    path, _ = saved
    with pytest.raises(FileNotFoundError, match="absent"):
        ckptfs.open(tmp_path / "absent")
    with pytest.raises(ValueError, match="io: 'fast'"):
        ckptfs.open(path, io="fast")
    with pytest.raises(TypeError, match="selcet"):
        ckptfs.open(path, selcet="t*")
    with ckptfs.open(path) as checkpoint:
        tensor = checkpoint["t19"]
        os.truncate(path, 5000)
        with pytest.raises(OSError, match=r"model\.safetensors") as caught:
            tensor.numpy()
        assert caught.value.errno == errno.ESTALE
    with pytest.raises(ValueError, match="closed"):
        tensor.numpy()


def test_progress_fits_tqdm(saved):
    from tqdm import tqdm

    path, arrays = saved
    total = sum(array.nbytes for array in arrays.values())
    for call in [
        lambda bar: ckptfs.load(path, framework="numpy", progress=bar),
        lambda bar: ckptfs.load_into({k: v.copy() for k, v in arrays.items()}, path, progress=bar),
        lambda bar: list(ckptfs.stream(path, framework="numpy", progress=bar)),
        lambda bar: ckptfs.save(arrays, path.with_suffix(".pack"), progress=bar),
    ]:
        with tqdm() as bar:
            call(bar)
            assert bar.n == bar.total == total


def test_ctrl_c_stops_a_load(endless):
    pairs, target = endless

    def interrupt():
        wait_until(lambda: target[0] == 0)
        os.kill(os.getpid(), signal.SIGINT)

    # The thread runs only if the load lets go of the GIL.
    threading.Thread(target=interrupt).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        ckptfs.fill(pairs)
    signal.signal(signal.SIGINT, previous)
    target[:] = 1
    assert target.all()


def test_an_error_in_the_callback_stops_a_load(endless):
    with pytest.raises(ZeroDivisionError):
        ckptfs.fill(endless[0], progress=lambda done, total: 1 / 0)


def test_threads_share_a_handle(saved):
    path, arrays = saved
    with ckptfs.open(path) as checkpoint, ThreadPoolExecutor(4) as pool:
        got = pool.map(lambda _: ckptfs.load(checkpoint, framework="numpy"), range(16))
        assert all(same(state, arrays) for state in got)


def test_a_handle_and_a_running_stream_survive_fork(saved):
    path, arrays = saved
    checkpoint = ckptfs.open(path)
    stream = ckptfs.stream(checkpoint, framework="numpy", prefetch=100_000)
    first = dict([next(stream)])
    child = os.fork()
    if not child:
        right = False
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            right = same(first | dict(stream), arrays) and same(checkpoint, arrays)
            checkpoint.close()
        finally:
            os._exit(not right)
    assert same(first | dict(stream), arrays)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("prefetch", [0, 40_000, 150_000, 1 << 30])
def test_stream_keeps_its_bound_and_resumes(saved, prefetch, monkeypatch):
    path, arrays = saved
    made, empty = [], np.empty
    monkeypatch.setattr(np, "empty", lambda *a, **k: made.append(empty(*a, **k)) or made[-1])
    stream, got = ckptfs.stream(path, framework="numpy", prefetch=prefetch), {}
    for _ in range(7):
        got.update([next(stream)])
        ahead = sum(array.nbytes for array in made[len(got) :])
        assert ahead <= prefetch
        assert ahead or not prefetch
    state = json.loads(json.dumps(stream.state_dict()))

    made.clear()
    resumed = ckptfs.stream(path, framework="numpy", prefetch=prefetch)
    resumed.load_state_dict(state)
    got.update(resumed)
    assert len(made) == len(arrays) - 7
    assert same(got, arrays)
    assert all(array.flags.owndata for array in got.values())
    with pytest.raises(ValueError, match="other tensors"):
        ckptfs.stream(path, framework="numpy", select="t0*").load_state_dict(state)


def test_stream_reads_on_beside_a_tensor_that_fills_its_bound(tmp_path, monkeypatch):
    arrays = {"a": np.ones(4096, np.uint8), "b": np.ones(1024, np.uint8)}
    ckptfs.save(arrays, path := tmp_path / "model.pack")
    calls, start, wait = [], ckptfs._core.load_start, ckptfs._core.load_wait
    monkeypatch.setattr(ckptfs._core, "load_start", lambda *a: calls.append("start") or start(*a))
    monkeypatch.setattr(ckptfs._core, "load_wait", lambda *a: calls.append("wait") or wait(*a))
    assert same(dict(ckptfs.stream(path, framework="numpy", prefetch=4096)), arrays)
    assert calls == ["start", "start", "wait", "wait"]


@pytest.mark.parametrize("prefetch", [0, 40 << 20, 1 << 30])
def test_stream_raises_at_the_damaged_tensor(tmp_path, prefetch):
    arrays = {f"t{i}": np.full(4 << 20, i + 1, np.uint8) for i in range(6)}
    path = tmp_path / "model.pack"
    ckptfs.save(arrays, path)
    data = bytearray(path.read_bytes())
    data[data.index(b"\4" * 4096) + (2 << 20)] ^= 1
    path.write_bytes(data)
    stream = ckptfs.stream(path, framework="numpy", prefetch=prefetch)
    for name in "t0", "t1", "t2":
        assert same(dict([next(stream)]), {name: arrays[name]})
    for _ in range(2):
        with pytest.raises(OSError, match=r"model\.pack"):
            next(stream)
        assert stream.state_dict()["position"] == 3


def test_a_dropped_stream_frees_everything_at_once(saved, monkeypatch):
    made, empty = [], np.empty

    def watched(*args, **keywords):
        array = empty(*args, **keywords)
        made.append(weakref.ref(array))
        return array

    def threads():
        return len(os.listdir("/proc/self/task"))

    gc.collect()
    before = threads(), len(os.listdir("/proc/self/fd"))
    monkeypatch.setattr(np, "empty", watched)
    stream = ckptfs.stream(saved[0], framework="numpy", prefetch=150_000)
    next(stream)
    assert len(made) > 1
    del stream
    assert not any(reference() is not None for reference in made)
    wait_until(lambda: threads() <= before[0] and len(os.listdir("/proc/self/fd")) <= before[1])


def test_mapped_tensors_share_memory_and_copy_on_write(saved, mount):
    path, arrays = saved
    inside = next(mount(path.parent).rglob("manifest.json")).parent
    descriptors = len(os.listdir("/proc/self/fd"))
    got = ckptfs.load(inside, framework="numpy", mmap=True)
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert same(got, arrays)
    program = """if True:
        import ckptfs, sys
        state = ckptfs.load(sys.argv[1], framework="numpy", mmap=True)
        state["t05"].sum()
        state["t06"][:] = 0
        print(open("/proc/self/smaps").read().split("tensors/t05")[1])
    """
    lines = [line.split() for line in python("-c", program, inside).splitlines()[1:15]]
    kib = {line[0]: int(line[1]) for line in lines}
    assert kib["Shared_Clean:"] == kib["Rss:"] > 0
    assert same(got, arrays)
    del got
    with pytest.raises(OSError, match="mount"):
        ckptfs.load(path, framework="numpy", mmap=True)


def test_neither_pytorch_nor_numpy_is_needed(saved):
    path, arrays = saved
    program = """if True:
        import sys
        sys.modules["torch"] = sys.modules["numpy"] = None
        import ckptfs
        print(ckptfs.open(sys.argv[1])["t00"][1, 2].tobytes().hex())
    """
    assert python("-c", program, path).strip() == arrays["t00"][1, 2].tobytes().hex()


def test_values_keep_their_types_without_pytorch(tmp_path):
    program = """if True:
        import sys
        sys.modules["torch"] = None
        import ckptfs, numpy
        want = {"pair": (1, [2.5, (None,)]), "raw": b"\\0", "set": {3}, "best": [float("inf")]}
        ckptfs.save(want | {"count": numpy.int64(4)}, sys.argv[1])
        got = ckptfs.load(sys.argv[1])
        assert got == want | {"count": 4}, got
    """
    python("-c", program, tmp_path / "saved.pack")


def test_save_does_not_drop_a_mask(tmp_path):
    with pytest.raises(TypeError, match=r"'a'.*mask"):
        ckptfs.save({"a": np.ma.array([1, 2], mask=[0, 1])}, tmp_path / "saved.pack")


def test_the_last_request_wins_across_checkpoints(saved):
    path, arrays = saved
    one, other = (ckptfs.open(path)["t00"][0] for _ in range(2))
    a, b = np.zeros((2, 50), np.float32)
    ckptfs.fill([(one[0], a), (other[1], a), (other[2], b), (one[3], b)])
    assert np.array_equal([a, b], arrays["t00"][0, [1, 3]])
