"""What only a real GPU can show. Not collected by default: `make check-gpu` runs it."""

import os
import time

import ckptfs
import pytest
import torch
from python.helpers import assert_same

A_WHILE = 300_000_000  # GPU cycles


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Enough for load() to take several batches, saved by PyTorch."""
    torch.manual_seed(0)
    sizes = [40 << 20] * 4 + [1 << 20] * 20 + [7] * 100
    state = {f"t{i}": torch.randn(size, device="cuda").bfloat16() for i, size in enumerate(sizes)}
    path = tmp_path_factory.mktemp("gpu") / "pytorch_model.bin"
    torch.save(state, path)
    return path, state


@pytest.fixture(params=["plain", "mount"])
def source(request, saved, mount):
    return saved[0] if request.param == "plain" else mount(saved[0].parent)


def equal(got, want):
    return got.keys() == want.keys() and all(torch.equal(got[k].cuda(), want[k]) for k in want)


def scribble_later(tensors):
    torch.cuda._sleep(A_WHILE)
    for tensor in tensors:
        tensor.fill_(7)


@pytest.mark.parametrize("side_stream", [False, True])
def test_a_load_follows_the_work_on_the_current_stream(saved, source, side_stream):
    with ckptfs.open(source) as checkpoint:
        got = ckptfs.load(checkpoint, "cuda")
        with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
            scribble_later(got.values())
            ckptfs.load_into(got, checkpoint)
        torch.cuda.synchronize()
        assert equal(got, saved[1])

        # The caching allocator hands these blocks out again while kernels still write to them.
        scribble_later(got.values())
        got.clear()
        got = ckptfs.load(checkpoint, "cuda")
        torch.cuda.synchronize()
        assert equal(got, saved[1])


def test_a_stream_reads_ahead_while_a_graph_is_captured(saved):
    graph, side, counter = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.zeros(1).cuda()
    counter += 1
    tensors = ckptfs.stream(saved[0], "cuda", prefetch=400 << 20, io="direct")
    got = dict([next(tensors)])
    with torch.cuda.stream(side):
        graph.capture_begin()
        counter += 1
        time.sleep(0.5)
        graph.capture_end()
    graph.replay()
    assert equal(got | dict(tensors), saved[1])
    assert counter.item() == 2


def test_stream_does_not_overwrite_what_kernels_still_read(saved, source):
    copies, streams = {}, [torch.cuda.Stream(), torch.cuda.Stream()]
    tensors = ckptfs.stream(source, "cuda", prefetch=8 << 20)
    for i in range(len(tensors)):
        with torch.cuda.stream(streams[i % 2]):
            name, tensor = next(tensors)
            assert tensor.untyped_storage().nbytes() == tensor.nbytes
            torch.cuda._sleep(A_WHILE // 100)
            copies[name] = tensor.clone()
    torch.cuda.synchronize()
    assert equal(copies, saved[1])


def test_a_dropped_stream_returns_its_memory(saved):
    before = torch.cuda.memory_allocated()
    tensors = ckptfs.stream(saved[0], "cuda")
    next(tensors)
    assert torch.cuda.memory_allocated() > before
    del tensors
    assert torch.cuda.memory_allocated() == before


def test_pinned_tensors(saved):
    path, want = saved
    got = dict(ckptfs.stream(path, pin_memory=True, select="t1*"))
    assert all(tensor.is_pinned() for tensor in got.values())
    zeros = torch.zeros_like(want["t10"])
    torch.cuda._sleep(A_WHILE)
    got["t10"].copy_(zeros, non_blocking=True)
    ckptfs.load_into(got, path)
    torch.cuda.synchronize()
    assert equal(got, {name: want[name] for name in got})


def test_offload_and_bring_back(saved, tmp_path):
    weight = torch.zeros_like(saved[1]["t0"])
    torch.cuda._sleep(A_WHILE)
    weight.copy_(saved[1]["t0"])
    ckptfs.save({"a": weight, "b": weight, "c": weight[:99:3]}, tmp_path / "offload.pack")
    got = ckptfs.load(tmp_path / "offload.pack", "cuda")
    assert got["a"] is got["b"]
    assert_same([got["a"], got["c"]], [weight, weight[:99:3]])


def test_cupy(saved, source, tmp_path):
    import cupy

    frame = cupy.zeros(2000, cupy.float32)
    ckptfs.fill([(ckptfs.open(source)["t4"][5:1005], frame[::2])])
    assert torch.equal(torch.from_numpy(frame[::2].get()), saved[1]["t4"][5:1005].float().cpu())
    assert not frame[1::2].any()
    ckptfs.save({"frame": frame}, tmp_path / "cupy.pack")
    assert (ckptfs.open(tmp_path / "cupy.pack")["frame"].numpy() == frame.get()).all()


def test_a_forked_child_loads_into_host_memory(saved):
    checkpoint = ckptfs.open(saved[0])
    want = checkpoint["t4"].torch("cuda").view(torch.uint8).cpu().numpy().tobytes()
    child = os.fork()
    if not child:
        right = False
        try:
            right = checkpoint["t4"].tobytes() == want
            checkpoint.close()
        finally:
            os._exit(not right)
    assert os.waitpid(child, 0)[1] == 0


def test_cupy_is_filled_after_its_current_stream(saved):
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        array = cupy.zeros(1 << 20, cupy.float32)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            scribble_later([torch.from_dlpack(array)])
        ckptfs.load_into({"t4": array}, saved[0])
        stream.synchronize()
    assert torch.equal(torch.from_dlpack(array), saved[1]["t4"].float())


def test_a_meta_model_with_hooks_and_aliases_loads_onto_the_gpu(tmp_path):
    def make():
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3)))
        model[2].weight = torch.nn.Parameter(model[0].weight.detach().T)
        model[1].register_load_state_dict_post_hook(lambda it, _: sums.append(it.weight.sum()))
        return model

    sums, state = [], {key: torch.randn_like(it) for key, it in make().state_dict().items()}
    torch.save(state, tmp_path / "saved.pt")
    want = make().cuda()
    want[2].weight = torch.nn.Parameter(want[0].weight.detach().T)
    want.load_state_dict(state)
    with torch.device("meta"):
        got = make()
    ckptfs.load_into(got, tmp_path / "saved.pt", device="cuda")
    assert all(it.is_cuda for it in got.parameters())
    assert_same([got.state_dict(), sums[1]], [want.state_dict(), sums[0]])
