"""Deferred tensors on a real GPU, where a load must also keep its place among queued kernels."""

import ckptfs
import pytest
import torch
import triton
import triton.language as tl
from ckptfs.deferred import Recorder

SIZE = 16 << 20


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    values, path = torch.randn(SIZE), tmp_path_factory.mktemp("deferred") / "model.pack"
    ckptfs.save({"w": values}, path)
    with ckptfs.open(path) as checkpoint:
        yield checkpoint["w"], values.cuda()


@pytest.mark.parametrize("side", [False, True])
def test_a_load_follows_the_kernels_queued_before_it(stored, side):
    lazy, values = stored
    target = torch.empty_like(values)
    with Recorder() as recorder, torch.cuda.stream(torch.cuda.Stream() if side else None):
        torch.cuda._sleep(200_000_000)
        target.zero_()
        target.copy_(recorder.tensor(lazy))
    torch.cuda.synchronize()
    assert torch.equal(target, values)


@triton.jit
def double(pointer):
    at = pointer + tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(at, tl.load(at) * 2)


def test_a_triton_kernel_waits(stored):
    lazy, values = stored
    double[(SIZE // 1024,)](values.clone())  # compiling would give the load time to finish
    with Recorder() as recorder:
        target = recorder.tensor(lazy).to("cuda")
        assert type(target) is torch.Tensor and not recorder.report.bytes
        double[(SIZE // 1024,)](target)
    assert torch.equal(target, values * 2) and not recorder.eager_bytes


def test_moving_and_casting(stored):
    lazy, values = stored
    with Recorder() as recorder:
        tensor = recorder.tensor(lazy).view(4096, -1).t()
        moved = [tensor.to("cuda", torch.bfloat16), tensor.cuda(), tensor.to("cuda", torch.int32)]
    for got in moved:
        expected = values.view(4096, -1).t().to(got.dtype)
        assert torch.equal(got, expected) and got.stride() == expected.stride()
