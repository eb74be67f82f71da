"""Deferred tensors against plain ones: the same program must leave the same bytes."""

import concurrent.futures
import copy
import ctypes
import io
import queue
import random
import threading

import ckptfs
import pytest
import torch
from ckptfs import _core, _queue
from ckptfs.deferred import Deferred, Recorder
from python.helpers import DEVICE, raw
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.torch

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
SHAPES = {"a": (12, 8), "b": (12, 8), "c": (4, 6, 8), "d": (96,), "e": (1, 24, 1, 4), "f": ()}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    torch.manual_seed(0)
    tensors = {
        f"{name}{i}": torch.randn(shape, dtype=torch.float64).to(dtype)
        for name, shape in SHAPES.items()
        for i, dtype in enumerate(FLOATS)
    }
    tensors["ints"] = torch.randint(100, (12, 8), dtype=torch.int32)
    tensors["big"] = torch.randn(512, 1024)
    path = tmp_path_factory.mktemp("deferred") / "model.safetensors"
    save_file(tensors, path)
    with ckptfs.open(path) as checkpoint:
        yield checkpoint, tensors


def some_view(rng, x):
    if not x.ndim:
        return x[None]
    dim = rng.randrange(x.ndim)
    size = x.shape[dim]
    start = rng.randrange(size)
    length = rng.randint(1, size - start)
    part = rng.choice([n for n in (1, 2, 3, 4) if size % n == 0])
    choices = [
        lambda: x.narrow(dim, start, length),
        lambda: x.narrow(dim - x.ndim, start - size, length),
        lambda: x.select(dim, start),
        lambda: x[(slice(None),) * dim + (slice(start, None, rng.choice([1, 1, 2])),)],
        lambda: x.permute(*rng.sample(range(x.ndim), x.ndim)),
        lambda: x.unsqueeze(dim) if x.ndim < 5 else x.squeeze(),
        lambda: rng.choice(x.chunk(part, dim)),
        lambda: rng.choice(x.unbind(dim)),
        lambda: x.unflatten(dim, (part, -1)) if x.ndim < 5 else x.data,
        lambda: x[...].detach(),
        lambda: x.unsqueeze(0).unbind()[0].transpose(0, dim),
        lambda: x.split(length, dim)[0].movedim(dim, 0),
    ]
    return rng.choice(choices)()


def some_step(rng, x, pool):
    if rng.random() < 0.55:
        return some_view(rng, x)
    mates = [it for it in pool if it.shape == x.shape]
    choices = [
        lambda: x.contiguous(),
        lambda: x.clone(),
        lambda: x.reshape(-1),
        lambda: x.to(rng.choice(FLOATS)),
        lambda: x.to("cpu", rng.choice(FLOATS), copy=True),
        lambda: torch.cat([x, rng.choice(mates)], rng.randrange(x.ndim)) if x.ndim else x,
        lambda: torch.stack([rng.choice(mates), x], rng.randint(-1, x.ndim)) if x.ndim < 5 else x,
        lambda: x.expand(2, *x.shape)[1],
        lambda: x * 2,
        lambda: x.sum(-1),
        lambda: x.add_(1),
        lambda: x.transpose_(0, -1),
        lambda: torch.zeros_like(x),
    ]
    return rng.choice(choices)()


def program(seed, read, names):
    """Does what loaders do, in any order. Returns all that it could observe."""
    rng = random.Random(seed)
    pool = [read(name) for name in rng.sample(names, 4)]
    arenas = [torch.zeros(24, 32, dtype=dtype, device=DEVICE) for dtype in FLOATS]
    seen = list(arenas)
    for _ in range(25):
        x = rng.choice(pool)
        if rng.random() < 0.6:
            pool.append(some_step(rng, x, pool))
            continue
        arena, kind = rng.choice(arenas), rng.randrange(7)
        if x.ndim == 2 and x.shape[0] <= 24 and x.shape[1] <= 32:
            row, column = rng.randint(0, 24 - x.shape[0]), rng.randint(0, 32 - x.shape[1])
            target = arena[row : row + x.shape[0], column : column + x.shape[1]]
        elif x.numel() <= arena.numel():
            start = rng.randint(0, arena.numel() - x.numel())
            target = arena.view(-1)[start : start + x.numel()].view(x.shape)
        else:
            continue
        if kind == 0:
            target[...] = x
        elif kind == 1:
            target = torch.zeros(x.shape[::-1], dtype=x.dtype).permute([*range(x.ndim)][::-1])
            seen.append(target.copy_(x))
        elif kind == 2 and x.ndim and x.stride(-1) == 1:
            as_bytes = some_view(rng, x.view(torch.uint8))
            seen.append(torch.zeros(as_bytes.shape, dtype=torch.uint8).copy_(as_bytes))
        else:
            target.copy_(x)
        other = some_view(rng, rng.choice(arenas))
        if kind == 3:
            seen.append(other + 1)
        elif kind == 4:
            other.fill_(7)
    return seen + pool


@pytest.mark.parametrize("inference", [False, True])
def test_random_programs(stored, monkeypatch, inference):
    checkpoint, tensors = stored
    names = [name for name in tensors if name != "big"]
    loaded = eager = 0
    for seed in range(inference * 1000, inference * 1000 + 150):
        monkeypatch.setattr(_queue, "BATCH_BYTES", [1, 1 << 30][seed % 2])
        monkeypatch.setattr(_queue, "LEAST_PIECE", [1, 32, 1 << 30][seed % 3])
        with torch.inference_mode(inference):
            expected = program(seed, lambda name: tensors[name].clone(), names)
            with Recorder() as recorder:
                got = program(seed, lambda name: recorder.tensor(checkpoint[name]), names)
            loaded, eager = loaded + recorder.report.bytes, eager + recorder.eager_bytes
            for i, (a, b) in enumerate(zip(expected, got, strict=True)):
                assert (a.shape, a.dtype) == (b.shape, b.dtype), (seed, i)
                assert a.is_contiguous() == b.is_contiguous(), (seed, i)
                assert raw(a) == raw(b), (seed, i)
    assert 0 < eager < 0.8 * loaded


LOADERS = {
    "rows": lambda a, b: a.narrow(0, 6, 6),
    "columns": lambda a, b: a[:, 4:],
    "transposed": lambda a, b: a.t().contiguous()[2:5],
    "heads": lambda a, b: a.view(2, 3, 2, 8).transpose(0, 1).reshape(12, 8)[4:8],
    "experts": lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], 1)[:, 10:14],
    "cast": lambda a, b: a.to(torch.bfloat16).chunk(2)[1],
    "bytes": lambda a, b: a.view(torch.uint8)[:, 8:16],
}


@pytest.mark.parametrize("kind", LOADERS)
def test_only_the_wanted_bytes_are_loaded_and_in_place(stored, monkeypatch, kind):
    monkeypatch.setattr(_queue, "LEAST_PIECE", 1)
    checkpoint, tensors = stored
    expected = LOADERS[kind](tensors["a0"], tensors["b0"])
    target = torch.zeros(expected.shape, dtype=expected.dtype)
    with Recorder() as recorder:
        source = LOADERS[kind](*(it for _, it in recorder.tensors(checkpoint, ["a0", "b0"])))
        target.copy_(source)
        new = recorder.load(source)
        assert recorder.report.bytes == 0
    assert type(new) is torch.Tensor and torch.equal(new, expected)
    assert torch.equal(target, expected)
    assert (recorder.report.bytes, recorder.eager_bytes) == (2 * expected.nbytes, 0)


def test_neighbouring_columns_do_not_wait_for_each_other(stored):
    checkpoint, tensors = stored
    fused = torch.nn.Parameter(torch.zeros(12, 20))
    with Recorder() as recorder:
        fused.data[:, :8] = recorder.tensor(checkpoint["a0"])
        fused.data.narrow(1, 8, 8).copy_(recorder.tensor(checkpoint["b1"]))
        fused.data[:, 16:].fill_(1)
        assert recorder.report.bytes == 0
    assert torch.equal(fused, torch.cat([tensors["a0"], tensors["b1"], torch.ones(12, 4)], 1))


def test_loading_goes_on_while_recording(stored, monkeypatch):
    checkpoint, _ = stored
    monkeypatch.setattr(_queue, "BATCH_BYTES", 1)
    targets = []
    with Recorder() as recorder:
        while not recorder.report.bytes:
            targets.append(recorder.load(recorder.tensor(checkpoint["a0"])))
        assert recorder.report.bytes < sum(target.nbytes for target in targets)


def bytes_at(tensor):
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def on_new_thread(tensor):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(bytes_at, tensor).result()


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return bytes_at(torch.load(io.BytesIO(file.getvalue())))


READERS = {
    "raw kernel": bytes_at,
    "new thread": on_new_thread,
    "numpy": lambda it: it.numpy().tobytes(),
    "dlpack": lambda it: bytes_at(torch.from_dlpack(it)),
    "tolist": lambda it: bytes_at(torch.tensor(it.tolist())),
    "deepcopy": lambda it: bytes_at(copy.deepcopy(it)),
    "save": saved,
    "operator": lambda it: bytes_at(torch.ops.aten.mul.Scalar(it, 1)),
    "list index": lambda it: bytes_at(it[list(range(len(it)))]),
    "parameter": lambda it: bytes_at(torch.nn.Parameter(it).data),
}


@pytest.mark.parametrize("reader", READERS)
def test_values_are_there_for_any_reader(stored, reader):
    checkpoint, tensors = stored
    target, expected = torch.zeros(12, 8), bytes_at(tensors["a0"])
    with Recorder() as recorder:
        target.copy_(recorder.tensor(checkpoint["a0"]))
        assert READERS[reader](target) == expected
        assert READERS[reader](recorder.tensor(checkpoint["a0"])) == expected
    assert threading.getprofile() is None


def test_memory_that_was_handed_out_is_filled_at_once(stored):
    checkpoint, tensors = stored
    target = torch.zeros(12, 8)
    with Recorder() as recorder:
        alias = target.numpy()
        target.copy_(recorder.tensor(checkpoint["a0"]))
        assert (alias == tensors["a0"].numpy()).all()


def test_an_older_thread_that_loads_ends_the_deferring(stored):
    checkpoint, tensors = stored
    target = torch.zeros(24, 8)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with Recorder() as recorder:
            a, b = (recorder.tensor(checkpoint[name]) for name in ("a0", "b0"))
            target[:12].copy_(a)
            pool.submit(target[6:18].copy_, b).result()
            target[12:].copy_(a)
            seen = pool.submit(target.clone).result()
    assert torch.equal(seen, torch.cat([tensors["a0"][:6], tensors["b0"][:6], tensors["a0"]]))


@pytest.mark.parametrize("way", ["submit", "queue", "event"])
def test_an_older_thread_that_is_woken_finds_the_values(stored, way):
    checkpoint, tensors = stored
    target, inbox, event = torch.zeros(12, 8), queue.Queue(), threading.Event()
    sleep, wake = {
        "submit": (int, None),
        "queue": (inbox.get, lambda: inbox.put(0)),
        "event": (event.wait, event.set),
    }[way]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(sleep)
        seen = pool.submit(bytes_at, target)
        with Recorder() as recorder:
            target.copy_(recorder.tensor(checkpoint["a0"]))
            assert not recorder.report.bytes
            if wake:
                wake()
            else:
                seen = pool.submit(bytes_at, target)
            assert seen.result() == bytes_at(tensors["a0"])


def test_a_thread_that_outlives_the_recording_is_left_as_it_was():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with Recorder():
            assert pool.submit(torch._C._len_torch_function_stack).result() == 1
        assert pool.submit(torch._C._len_torch_function_stack).result() == 0


def test_a_dispatch_mode_sees_each_copy_and_its_result(stored):
    checkpoint, tensors = stored
    results = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if op is torch.ops.aten.copy_.default:
                results.append(result.clone())
            return result

    with Recorder() as recorder, Spy():
        torch.empty(512, 1024, device="meta").copy_(recorder.tensor(checkpoint["big"]))
        torch.zeros(12, 8).copy_(recorder.tensor(checkpoint["a0"]))
    assert results[0].is_meta and torch.equal(results[1], tensors["a0"])
    assert recorder.report.bytes == tensors["a0"].nbytes


def test_a_subclass_of_parameter_is_deferred_too(stored):
    checkpoint, tensors = stored

    class Own(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return super().__torch_function__(function, types, args, kwargs or {})

    calls, target = [], Own(torch.zeros(12, 8), requires_grad=False)
    with Recorder() as recorder:
        target.copy_(recorder.tensor(checkpoint["a0"]))
        assert recorder.report.bytes == 0 and torch.Tensor.copy_ in calls
    assert torch.equal(target, tensors["a0"])


def test_a_target_may_let_go_of_its_memory(stored):
    checkpoint, tensors = stored
    first, second = (torch.nn.Parameter(torch.zeros(512, 1024)) for _ in range(2))
    with Recorder() as recorder:
        first.data.copy_(recorder.tensor(checkpoint["big"]))
        first.data = torch.ones(3)
        second.data = recorder.tensor(checkpoint["a0"])
    assert torch.equal(first, torch.ones(3)) and bytes_at(second) == bytes_at(tensors["a0"])


def test_deferred_tensors_outlive_the_block_and_the_checkpoint(stored):
    checkpoint, tensors = stored
    with ckptfs.open(checkpoint.path) as own, Recorder() as recorder:
        kept = dict(recorder.tensors(own, prefix="model."))
        part = recorder.tensor(own["c1"][1, 2:5])
    assert type(kept["model.a0"]) is Deferred and type(kept["model.f0"]) is torch.Tensor
    assert part.is_contiguous() and torch.equal(part, tensors["c1"][1, 2:5])
    for name, tensor in tensors.items():
        assert bytes_at(torch.empty_like(tensor).copy_(kept["model." + name])) == bytes_at(tensor)
    target = torch.zeros(12, 8)
    target.data = kept["model.b0"].data
    with pytest.raises(RuntimeError, match="no memory of its own"):
        target.sum()


def test_pytorch_refuses_what_it_would_have_refused(stored):
    checkpoint, _ = stored
    with Recorder() as recorder:
        source = recorder.tensor(checkpoint["a0"])
        for target, words in [
            (torch.zeros(8, 12), "must match"),
            (torch.zeros(8).expand(12, 8), "more than one element"),
            (torch.zeros(12, 8, requires_grad=True), "leaf Variable"),
        ]:
            with pytest.raises(RuntimeError, match=words):
                target.copy_(source)
        with pytest.raises(RuntimeError, match="exceeds"):
            source.narrow(0, 8, 8)
        with pytest.raises(RuntimeError, match="one Recorder"), Recorder():
            pass


def test_a_failed_load_is_not_lost_when_the_loader_ignores_it(tmp_path):
    save_file({"w": torch.ones(64, 64)}, path := tmp_path / "model.safetensors")
    with ckptfs.open(path) as checkpoint, pytest.raises(OSError, match=path.name):
        path.write_bytes(b"")
        with Recorder() as recorder:
            target = recorder.load(recorder.tensor(checkpoint["w"]))
            with pytest.raises(OSError):
                target.sum()
    assert not torch._C._len_torch_function_stack()


def test_regions_never_miss_an_overlap():
    rng, spared = random.Random(0), 0
    for _ in range(300):
        regions, taken = _core.regions_new(), set()
        for _ in range(8):
            view = torch.arange(4 * 6 * 8).view(4, 6, 8)
            for _ in range(4):
                view = some_view(rng, view)
            region = 4096 + view.storage_offset() * 2, view.shape, view.stride(), 2
            cells = set(view.reshape(-1).tolist())
            if not _core.regions_meet(regions, *region):
                assert not cells & taken
                spared += bool(taken)
            _core.regions_add(regions, *region, False)
            taken |= cells
    assert spared > 300


def test_fill_in_the_background(stored):
    checkpoint, tensors = stored
    lazy = checkpoint["big"]
    target = torch.zeros(lazy.shape, dtype=lazy.torch_dtype)
    filling = ckptfs.fill([(lazy, target)], wait=False)
    assert filling.wait().bytes == lazy.nbytes == ckptfs.fill([(lazy, target.clone())]).bytes
    assert filling.wait() is filling.wait() and torch.equal(target, tensors["big"])
    with ckptfs.fill([(lazy, target)], wait=False) as cancelled:
        pass
    with pytest.raises(ValueError, match="cancelled"):
        cancelled.wait()
