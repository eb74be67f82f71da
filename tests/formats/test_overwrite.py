"""dcp.save overwrites data files under the old metadata; copies make newer data files too."""

import itertools
import shutil
import subprocess
import threading
import time

import pytest
from formats.craft import Chunk, contents, dcp, postdate
from support import CKPTFS, refusal, wait_until

FILES = dcp(8, Chunk(0, 4), Chunk(4, 4, file="__1_0.distcp"), saved_in="saved")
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
def test_a_copy_in_any_order_opens_under_any_name(saved, order):
    copy = copy_in_order(saved, *order)
    assert contents(copy) == WHOLE
    shutil.rmtree(saved)
    assert contents(copy.rename(saved)) == WHOLE


def test_a_copy_that_begins_a_file_in_the_tick_of_the_metadata(tmp_path):
    """As git and cp do, since the metadata is small."""
    (folder := tmp_path / "saved").mkdir()
    (folder / "__0_0.distcp").write_bytes(FILES["__0_0.distcp"])
    tick()
    together = [folder / ".metadata", folder / "__1_0.distcp"]

    def begin_together():
        for path in together:
            path.unlink(missing_ok=True)
        for path in together:
            path.open("x").close()
        return len({path.stat().st_ctime_ns for path in together}) == 1

    wait_until(begin_together)
    for path in together:
        path.write_bytes(FILES[path.name])
        tick()
    assert contents(folder) == WHOLE


@pytest.mark.parametrize("ahead", [0.2, 3600])
def test_a_writer_whose_clock_is_ahead(saved, ahead):
    postdate(saved / "__1_0.distcp", ahead)
    assert contents(saved) == WHOLE
    assert contents(shutil.copytree(saved, saved.with_name("copy"))) == WHOLE


def test_times_in_a_bucket_are_no_sign(saved, bucket):
    (saved / "__1_0.distcp").write_bytes(FILES["__1_0.distcp"])
    assert OVERWRITING in refusal("ls", saved)
    assert contents(bucket(saved.parent) / "saved") == WHOLE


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
    ("name", "suffix", "order"),
    [
        ("saved", ".part", ["__0_0.distcp", "__1_0.distcp", ".metadata"]),
        ("other", "", ["__0_0.distcp", "__1_0.distcp", ".metadata"]),
        ("saved", "", [".metadata", "__0_0.distcp", "__1_0.distcp"]),
        ("saved", "", ["__0_0.distcp", ".metadata", "__1_0.distcp"]),
    ],
)
def test_parallel_downloads_open(tmp_path, name, suffix, order):
    """All the files are begun, and the metadata is the first to end."""
    (folder := tmp_path / name).mkdir()
    for file in order:
        (folder / (file + suffix)).touch()
        tick()
    for file in sorted(order):
        (folder / (file + suffix)).write_bytes(FILES[file])
        (folder / (file + suffix)).rename(folder / file)
        tick()
    assert contents(folder) == WHOLE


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
def test_a_save_by_a_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in range(2):  # the first may take less than a tick
        save_step("./run/latest", step)
        tick()
    shard = tmp_path / "run/latest/__0_0.distcp"
    shard.write_bytes(shard.read_bytes())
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
def test_a_loop_of_saves_never_gives_a_mix(tmp_path):
    from safetensors.numpy import load_file

    path, out, stop = tmp_path / "latest", tmp_path / "out", threading.Event()

    def train():
        for step in range(1, 1 << 30):
            save_step(path, step)
            if stop.wait(0.1 * (step % 2)):
                return

    for _ in range(2):  # the first may take less than a tick
        save_step(path, 0)
        tick()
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
