"""Tensors on a real GPU that are overwritten the moment that a save allows it."""

import os

import ckptfs
import pytest
import torch
import torch.distributed.checkpoint as dcp
from python.helpers import assert_same

A_WHILE = 100_000_000  # GPU cycles


@pytest.fixture(scope="module")
def want():
    torch.manual_seed(0)
    state = {f"big{i}": torch.randn(40 << 20, device="cuda").bfloat16() for i in range(5)}
    state |= {f"small{i}": torch.randn(1 + 997 * i, device="cuda") for i in range(60)}
    state["noise"] = torch.randint(1 << 15, [3 << 20], device="cuda").short().view(torch.float16)
    state["zeros"], state["ids"] = torch.zeros(1 << 20).cuda(), torch.arange(1 << 20).cuda()
    state["host"] = torch.randn(1 << 20)
    return state


def made_late(want):
    """Copies that get their values only after the current stream has been busy for a while."""
    state = {name: torch.zeros_like(it) for name, it in want.items()}
    torch.cuda._sleep(A_WHILE)
    for name, it in state.items():
        it.copy_(want[name])
    return state


def overwrite(state, stream):
    """From the end, which is copied last."""
    with torch.cuda.stream(stream), torch.no_grad():
        for it in reversed(state.values()):
            it.fill_(7)


def assert_holds(path, want):
    got = ckptfs.load(path, "cuda")
    assert got.keys() == want.keys()
    for name, it in want.items():
        assert torch.equal(got[name].view(torch.uint8), it.cuda().view(torch.uint8)), name


@pytest.mark.parametrize(("staging", "side"), [(None, False), (None, True), ("128M", True)])
def test_tensors_may_change_when_save_returns(want, tmp_path, staging, side):
    other = torch.cuda.Stream()
    with ckptfs.Saver(tmp_path, staging=staging) as saver:
        for name in "first", "second":
            with torch.cuda.stream(torch.cuda.Stream() if side else None):
                state = made_late(want)
                saver.save(state, name)
                overwrite(state, other if side else None)
            torch.cuda.synchronize()
    assert_holds(tmp_path / "first", want)
    assert_holds(tmp_path / "second", want)


@pytest.mark.parametrize("side", [False, True])
def test_buffers_may_change_at_once_and_parameters_in_the_step(want, tmp_path, side):
    stream, state = torch.cuda.Stream() if side else None, made_late(want)
    params = {k: it.requires_grad_() for k, it in state.items() if k.startswith(("big1", "big3"))}

    class Overwriting(torch.optim.Optimizer):
        def step(self):
            overwrite(params, stream)

    optimizer = Overwriting(params.values(), {})
    with ckptfs.Saver(tmp_path, optimizer=optimizer) as saver:
        saver.save(state, "a")
        overwrite({k: it for k, it in state.items() if k not in params}, stream)
        optimizer.step()
    assert_holds(tmp_path / "a", want)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_may_change_when_async_save_returns(want, tmp_path):
    other, writer = torch.cuda.Stream(), ckptfs.dcp.Writer(tmp_path)
    with torch.cuda.stream(torch.cuda.Stream()):
        state = made_late(want)
        future = dcp.async_save(state, storage_writer=writer)
        overwrite(state, other)
    future.result()
    writer.close()
    assert_holds(tmp_path, want)


def test_a_graph_is_captured_during_a_save_and_a_child_forked(want, tmp_path):
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1).cuda()
    params = {k: it.clone().requires_grad_() for k, it in want.items() if k.startswith("big")}
    counter += 1
    with ckptfs.Saver(tmp_path, optimizer=torch.optim.SGD(params.values()), staging="64M") as saver:
        saver.save(params, "a")
        if not (child := os.fork()):
            os._exit(0)
        with torch.cuda.graph(graph):
            counter += 1
            saver.wait_copied()
    graph.replay()
    assert counter.item() == 2 and os.waitpid(child, 0)[1] == 0
    assert_holds(tmp_path / "a", {k: want[k] for k in params})


def test_copies_on_gpus_are_told_apart(want):
    from ckptfs._shares import Item, digests_of

    base = want["big0"][1:100_002]
    changed = [base.clone() for _ in range(3)]
    changed[1][5], changed[2][-1] = 100, 100
    tensors = base, *changed, base.flip(0), want["small0"][0], want["ids"] > 0
    digests = digests_of([Item("", "", it) for it in tensors])
    assert digests[0] == digests[1] and len(set(digests)) == len(tensors) - 1


def test_an_iterator_of_gpu_tensors_is_cast(want, tmp_path):
    names = "small9", "big0", "ids"
    ckptfs.save(((k, want[k]) for k in names), tmp_path / "a.pack", dtype="bf16")
    cast = {k: want[k] if k == "ids" else want[k].bfloat16() for k in names}
    assert_same(ckptfs.load(tmp_path / "a.pack"), cast)
