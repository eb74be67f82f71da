"""The examples in C, and `ckptfs load`."""

import subprocess

import pytest
from gpu.harness import environment
from support import BUILD, refusal, run


def example(name, *args):
    command = [BUILD / "examples" / name, *map(str, args)]
    return subprocess.run(command, env=environment(), stdout=subprocess.PIPE, check=True).stdout


def test_ioctl_load(model, store_mount):
    file = store_mount / model.path.name / "chunks" / "wide" / ":,1of2"
    assert example("ioctl_load", file) == model.arrays["wide"][:, 2050:].tobytes()


def test_rank_load(model, reach):
    expected = []
    for name, array in model.arrays.items():
        rows = -(-len(array) // 4) if array.ndim else 0
        part = (array[3 * rows :] if array.ndim else array).reshape(-1).view("u1")
        expected.append(f"{name} {part.size} {part.sum()}")
    found = example("rank_load", reach(model.path), 3, 4).decode().splitlines()
    assert sorted(found) == sorted(expected)


def test_load_command(model, reach):
    path = reach(model.path)
    report = run("load", path, "--device", "cuda:0", env=environment()).stdout.decode()
    assert "cuda:0" in report
    assert ("IPC" in report) == (path != model.path)


@pytest.mark.parametrize(("device", "visible"), [("cuda:0", ""), ("cuda:99", "0")])
def test_load_command_without_that_device(model, device, visible):
    env = {**environment(), "CUDA_VISIBLE_DEVICES": visible}
    assert "CUDA" in refusal("load", model.path, "--device", device, env=env)
