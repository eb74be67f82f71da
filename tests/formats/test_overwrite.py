"""dcp.save overwrites data files under the old metadata; copies make newer data files too."""

import itertools
import os
import shutil
import subprocess
import threading
import time

import pytest
from formats.craft import Chunk, contents, dcp, postdate
from support import CKPTFS, refusal

FILES = dcp(8, Chunk(0, 4), Chunk(4, 4, file="__1_0.distcp"))
WHOLE = {"w": bytes(range(8))}
OVERWRITING = "written after .metadata: a save is overwriting this checkpoint"


def tick():
    """Outlasts the coarsest step of the clock that stamps files."""
    time.sleep(0.02)


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "saved").mkdir()
    for file, data in FILES.items():
        (tmp_path / "saved" / file).write_bytes(data)
        tick()
    return tmp_path / "saved"


@pytest.mark.parametrize("written", [0, 50, None])
def test_a_rewritten_data_file(saved, written):
    (saved / "__1_0.distcp").write_bytes(FILES["__1_0.distcp"][:written])
    assert f"__1_0.distcp: {OVERWRITING}" in refusal("ls", saved)


def test_the_way_out(saved):
    (saved / "__1_0.distcp").touch()
    assert f"touch {saved}/.metadata" in refusal("ls", saved)
    (saved / ".metadata").touch()
    assert contents(saved) == WHOLE


def test_a_rewritten_file_of_a_copy(saved):
    copy = shutil.copytree(saved, saved.with_name("copy"))
    tick()
    (copy / "__1_0.distcp").write_bytes(FILES["__1_0.distcp"])
    assert OVERWRITING in refusal("ls", copy)


def copy_in_order(saved, *order):
    copy = saved.with_name("copy")
    copy.mkdir()
    for file in order:
        shutil.copyfile(saved / file, copy / file)
        tick()
    return copy


ORDERS = list(itertools.permutations(FILES))


@pytest.mark.parametrize("order", ORDERS)
def test_the_first_overwrite_of_a_copy_without_times(saved, order):
    copy = copy_in_order(saved, *order)
    assert contents(copy) == WHOLE
    postdate(copy / "__1_0.distcp", 3600)
    assert f"__1_0.distcp: {OVERWRITING}" in refusal("ls", copy)


def test_a_slow_download_opens(saved):
    copy = copy_in_order(saved, ".metadata", "__0_0.distcp", "__1_0.distcp")
    postdate(copy / "__0_0.distcp", 1000)
    postdate(copy / "__1_0.distcp", 3600)
    assert contents(copy) == WHOLE


@pytest.fixture
def no_birth_times(tmp_path, monkeypatch):
    """As on NFS."""
    shim, source = tmp_path / "shim.so", b"int statx(void) { return -1; }"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim], input=source, check=True)
    monkeypatch.setenv("LD_PRELOAD", f"{os.environ.get('LD_PRELOAD', '')} {shim}")
    monkeypatch.setenv("ASAN_OPTIONS", "verify_asan_link_order=0", prepend=":")


@pytest.mark.usefixtures("no_birth_times")
def test_an_overwrite_without_birth_times(saved):
    postdate(saved / "__1_0.distcp", 3600)
    assert f"__1_0.distcp: {OVERWRITING}" in refusal("ls", saved)


@pytest.mark.usefixtures("no_birth_times")
def test_a_slow_copy_without_birth_times_opens(saved):
    copy = copy_in_order(saved, "__0_0.distcp", ".metadata", "__1_0.distcp")
    postdate(copy / "__1_0.distcp", 3600)
    assert contents(copy) == WHOLE


@pytest.mark.parametrize(
    "command",
    [
        "cp -r saved copy",
        "cp -a saved copy",
        "mkdir copy; tar c -C saved . | tar x -C copy",
        "mkdir copy; for f in saved/.metadata saved/*; do cp $f copy; sleep 0.02; done",
    ],
)
def test_copies_open(saved, command):
    subprocess.run(command, shell=True, cwd=saved.parent, check=True)
    assert contents(saved.with_name("copy")) == WHOLE


@pytest.mark.parametrize(
    ("suffix", "order"),
    [
        (".part", ["__0_0.distcp", "__1_0.distcp", ".metadata"]),
        ("", [".metadata", "__0_0.distcp", "__1_0.distcp"]),
        ("", ["__0_0.distcp", ".metadata", "__1_0.distcp"]),
    ],
)
def test_parallel_downloads_open(tmp_path, suffix, order):
    """All the files are begun, and the metadata is the first to end."""
    for file in order:
        (tmp_path / (file + suffix)).touch()
        tick()
    for file in sorted(order):
        (tmp_path / (file + suffix)).write_bytes(FILES[file])
        (tmp_path / (file + suffix)).rename(tmp_path / file)
        tick()
    assert contents(tmp_path) == WHOLE


def save_step(path, step):
    import torch
    import torch.distributed.checkpoint as torch_dcp

    state = {f"w{i}": torch.full((50_000,), step % 256, dtype=torch.uint8) for i in range(8)}
    writer = torch_dcp.FileSystemWriter(path, single_file_per_rank=False)
    torch_dcp.save(state, storage_writer=writer)


@pytest.mark.torch
def test_a_copy_back_to_where_it_was_saved_opens(tmp_path):
    save_step(tmp_path / "step", 1)
    backup = (tmp_path / "step").rename(tmp_path / "backup")
    (tmp_path / "step").mkdir()
    for file in sorted(backup.iterdir()):
        shutil.copyfile(file, tmp_path / "step" / file.name)
    assert contents(tmp_path / "step") == contents(backup)


@pytest.mark.torch
def test_a_relative_path_and_a_later_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_step("./run/latest", 1)
    tick()
    shard = tmp_path / "run/latest/__0_0.distcp"
    shard.write_bytes(shard.read_bytes())
    tick()
    shard.with_name("log.txt").touch()
    assert OVERWRITING in refusal("ls", shard.parent)


def save_as_rank(path, rank, state, **settings):
    """What dcp.save(use_collectives=False) does on one rank."""
    import torch.distributed.checkpoint as torch_dcp

    writer = torch_dcp.FileSystemWriter(path, **settings)
    planner = torch_dcp.DefaultSavePlanner()
    writer.set_up_storage_writer(True, rank=rank, use_collectives=False)
    planner.set_up_planner(state)
    plan = writer.prepare_local_plan(planner.create_local_plan())
    (plan,), metadata = planner.create_global_plan([plan])
    writer.finish(metadata, [writer.write_data(plan, planner).wait()])


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
@pytest.mark.parametrize("as_tensor", [False, True])
def test_ranks_that_hold_different_steps(tmp_path, as_tensor):
    import torch

    def save(rank, step):
        state = {f"w{rank}": torch.full((1,), step, dtype=torch.uint8)}
        state["optim"] = {"step": torch.tensor(step) if as_tensor else step}
        save_as_rank(tmp_path, rank, state)

    for rank, step in [(0, 1), (1, 1), (0, 2)]:
        save(rank, step)
    assert "__1_0.distcp: 'optim.step' differs from that in __0_0.distcp" in refusal("ls", tmp_path)
    save(1, 2)
    assert contents(tmp_path, "--select=w*") == {"w0": b"\2", "w1": b"\2"}


@pytest.mark.torch
def test_a_plain_tensor_that_each_rank_has_its_own_of(tmp_path):
    import torch

    for rank in range(4):
        same = torch.zeros(9000, dtype=torch.uint8)
        own = same.clone()
        own[0] = rank // 2
        save_as_rank(tmp_path, rank, {"same": same, "own": own})
    assert "tensor 'own': it differs among the ranks" in refusal("ls", tmp_path)
    assert contents(tmp_path, "--exclude=own") == {"same": bytes(9000)}


@pytest.mark.torch
def test_a_loop_of_saves_never_gives_a_mix(tmp_path):
    from safetensors.numpy import load_file

    path, out, stop = tmp_path / "latest", tmp_path / "out", threading.Event()

    def train():
        for step in range(1, 1 << 30):
            save_step(path, step)
            if stop.wait(0.1 * (step % 2)):
                return

    save_step(path, 0)
    trainer, steps, caught = threading.Thread(target=train), set(), 0
    trainer.start()
    try:
        while len(steps) < 10 or caught < 10:
            assert trainer.is_alive()
            done = subprocess.run([CKPTFS, "export", path, out], capture_output=True, check=False)
            assert done.returncode in (0, 2)
            caught += OVERWRITING.encode() in done.stderr
            if done.returncode == 0:
                tensors = load_file(next(out.glob("*.safetensors"))).values()
                values = {value for tensor in tensors for value in (tensor.min(), tensor.max())}
                assert (len(tensors), len(values)) == (8, 1)
                steps |= values
                shutil.rmtree(out)
    finally:
        stop.set()
        trainer.join()
