"""Tensors that a recipe has cut reach a GPU by every way."""

import errno
import random
import shutil
from types import SimpleNamespace

import pytest
from gpu import ioctls
from gpu.harness import Load, Piece, Refused, Way, lay_out, random_pieces, whole
from safetensors.numpy import load_file
from support import ROOT, run

RECIPES = ROOT / "tests/recipes/fixtures"


@pytest.fixture(
    scope="module",
    params=["titan05-llama", "megatron015-qwen3-tied-interleaved", "z3-w5-subgroups"],
)
def trained(request, store):
    """The exports are held to the trainers' own logits elsewhere."""
    folder = store / request.param
    if (RECIPES / request.param).exists():
        shutil.copytree(RECIPES / request.param / "assets", folder)
        step = shutil.copytree(RECIPES / request.param / "step-1", folder / "step-1")
    else:
        shutil.copytree(ROOT / "tests/deepspeed/fixtures" / request.param / "run", folder)
        step = folder / "global_step3"
    run("export", step, folder / "out")
    arrays = load_file(folder / "out/model.safetensors")
    arrays = {name: it.view("u4") for name, it in arrays.items()}
    return SimpleNamespace(path=step, arrays=arrays, ballast=False)


def pieces_of(model):
    casts = [
        Piece(k, it.view("f4").astype("f2").view("u2"), dtype="F16")
        for k, it in model.arrays.items()
    ]
    return whole(model) + casts + random_pieces(random.Random(0), model, 60)


@pytest.mark.parametrize("allocator", ["plain", "vmm"])
def test_a_recipe_of_the_clients(client, trained, reach, allocator):
    path = reach(trained.path)
    client.open(path, recipe="auto")
    report = Load(client, pieces_of(trained), allocator=allocator).verify()
    through_mount = Way.IPC if allocator == "plain" else Way.BOUNCE
    assert report.ways == (Way.LOCAL if path == trained.path else through_mount)


def test_a_recipe_of_the_mounts(client, trained, serve, store):
    _, folder = serve("keep_gpu", "recipe=auto", of=trained)
    folder = folder.parent / trained.path.relative_to(store)
    client.open(folder)
    assert Load(client, pieces_of(trained)).verify().ways == Way.IPC


def test_every_other_index_by_ioctl(client, model, store_mount):
    folder, array = store_mount / model.path.name, model.arrays["conv"]
    box = slice(3, 4), slice(2, 47, 2), slice(1, 5), slice(0, 2)
    pieces = [Piece("conv", array[box], box)]
    buffer, offsets = lay_out(client, pieces)
    (request,) = ioctls.requests(folder, pieces, buffer, offsets)
    with ioctls.opened(folder) as fd:
        # One is past the end, one follows a dimension of several indexes, and one is not there.
        for dimension, start in (1, 3), (3, 2), (4, 2):
            request.flags, request.start[1] = dimension + 1 << 8, start
            with pytest.raises(Refused, match="every other") as refused:
                ioctls.add(fd, [request])
            assert refused.value.errno == errno.EINVAL
        request.flags = 2 << 8
        ioctls.add(fd, [request])
        ioctls.call(fd, ioctls.RunCall())
    buffer.check()
