"""Whole batches of dense tensors, which take a shorter way than others and must end the same."""

import ckptfs
import pytest
import torch
import torch.distributed.checkpoint as dcp
from python.helpers import DEVICE, assert_same

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:torch.distributed is")]

# Each makes the destination "b" from memory in which "a" takes the items from 16 to 32.
NEIGHBOURS = {
    "before": lambda memory: memory[:16],
    "after": lambda memory: memory[32:48],
    "over its first item": lambda memory: memory[1:17],
    "over its last item": lambda memory: memory[31:47],
    "the same": lambda memory: memory[16:32],
    "strided": lambda memory: memory[32::2],
    "negated": lambda memory: torch._neg_view(memory[32:48]),
    "narrower": lambda memory: memory[32:40].view(torch.bfloat16),
    "wider": lambda memory: memory[32:].view(torch.float64),
}


def by_reader(state, path):
    dcp.load(state, storage_reader=ckptfs.dcp.Reader(path))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    state = {"a": torch.arange(16) / 3, "b": torch.arange(100, 116) / 7}
    torch.save(state, path := tmp_path_factory.mktemp("dense") / "state.pt")
    return path, state


def compare(load, saved, neighbour):
    got, want = (torch.zeros(64, device=DEVICE) for _ in range(2))
    load({"a": got[16:32], "b": neighbour(got)}, saved[0])
    want[16:32].copy_(saved[1]["a"])
    neighbour(want).copy_(saved[1]["b"].to(DEVICE))
    assert_same(got, want)
    assert got._version


@pytest.mark.parametrize("load", [ckptfs.load_into, by_reader])
@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_a_load_ends_as_copies_in_turn_would(saved, load, neighbour):
    compare(load, saved, NEIGHBOURS[neighbour])


@pytest.mark.parametrize("dtype", [torch.int32, torch.float8_e4m3fn, torch.bool])
def test_the_reader_leaves_other_casts_to_pytorch(saved, dtype):
    compare(by_reader, saved, lambda memory: memory[32:].view(dtype)[:16])


@pytest.mark.parametrize("load", [ckptfs.load_into, by_reader])
def test_a_storage_that_is_one_byte_short_is_refused(saved, load, tmp_path):
    state = {"a": torch.zeros(16, device=DEVICE), "b": torch.zeros(20, device=DEVICE)[4:]}
    state["b"].untyped_storage().resize_(79)
    with pytest.raises(BaseException, match="needs 64 bytes, but the destination has 63"):
        load(state, saved[0])
    assert not state["a"].any()
    with pytest.raises(ValueError, match="'b': its storage has been freed"):
        ckptfs.save(state, tmp_path / "short.pack")
