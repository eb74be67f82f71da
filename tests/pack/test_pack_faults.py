"""Whatever stops a write, the name holds the old checkpoint or the new one, whole."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess

import pytest
from faults.inject import faulty, sweep
from pack import spec_reader
from pack.helpers import save, save_folder, saved, weights, write_safetensors
from support import CKPTFS, refusal, run, wait_until

FAULTS = {
    "full": {"errno": errno.ENOSPC, "onward": 1},
    "error": {"errno": errno.EIO},
    "kill": {"kill": 1},
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tensors = {"w": ("BF16", [9, 500000], weights(1, 500000) * 9)}
    return write_safetensors(tmp_path_factory.mktemp("source") / "a.safetensors", tensors)


@pytest.fixture
def pack(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "a.pack"


def attempt(*args, env):
    command = [CKPTFS, "pack", *args]
    return subprocess.run(command, env=env, capture_output=True, timeout=60, check=False)


@pytest.mark.parametrize("flags", [[], ["--compress"]])
@pytest.mark.parametrize("fault", FAULTS)
def test_every_write_can_fail(source, pack, fault, flags, tmp_path):
    run("pack", source, pack, *flags)
    new, failures = pack.read_bytes(), 0
    for env in sweep(tmp_path, call="write,sync,rename", path=pack.parent, **FAULTS[fault]):
        pack.write_bytes(b"old")
        done = attempt(source, pack, *flags, env=env)
        failures += done.returncode != 0
        if done.returncode == -signal.SIGKILL:
            assert pack.read_bytes() in (b"old", new)
            assert len(os.listdir(pack.parent)) <= 2
            continue
        assert os.listdir(pack.parent) == [pack.name]
        written = done.returncode == 0 or b"written, but its folder" in done.stderr
        assert pack.read_bytes() == (new if written else b"old")
        if done.returncode:
            assert done.returncode == 2
            assert f"{pack}: ".encode() in done.stderr
            assert os.strerror(FAULTS[fault]["errno"]).encode() in done.stderr
    assert failures >= 9  # three batches, the index, the header, the cut, two syncs, the rename


@pytest.mark.parametrize("call", ["read", "alloc", "thread"])
def test_other_calls_can_fail(source, pack, call, tmp_path):
    run("pack", source, pack, "--compress")
    new = pack.read_bytes()
    code = {"read": errno.EIO, "alloc": errno.ENOMEM, "thread": errno.EAGAIN}[call]
    for env in sweep(tmp_path, call=call, errno=code):
        pack.write_bytes(b"old")
        done = attempt(source, pack, "--compress", "--threads=3", env=env)
        assert done.returncode in (0, 2), done.stderr
        assert pack.read_bytes() == (b"old" if done.returncode else new)
        assert os.listdir(pack.parent) == [pack.name]


@pytest.mark.parametrize(
    "switch",
    [{"no_direct": "open"}, {"no_direct": "io"}, {"no_fallocate": 1}, {"short": 1}, {"eintr": 1}],
    ids=str,
)
def test_awkward_filesystems(source, pack, switch):
    run("pack", source, pack, "--compress")
    new = pack.read_bytes()
    pack.unlink()
    run("pack", source, pack, "--compress", env=faulty(**switch))
    assert pack.read_bytes() == new


def test_ctrl_c_leaves_nothing(source, pack):
    def default_sigint():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [CKPTFS, "pack", source, pack, "--threads=1", "--io=buffered"]
    env = faulty(delay_us=300000, path=source)
    with subprocess.Popen(command, env=env, preexec_fn=default_sigint) as process:
        wait_until(lambda: os.listdir(pack.parent))
        process.send_signal(signal.SIGINT)
    assert process.returncode == -signal.SIGINT
    assert not os.listdir(pack.parent)


def test_only_abandoned_leftovers_go(source, pack):
    attempt(source, pack, env=faulty(call="rename", at=1, kill=1))
    (left,) = pack.parent.iterdir()
    assert "holds none" in refusal("verify", pack.parent)
    recent, stale = (pack.with_name(f".ckptfs-tmp-elsewher-{n}") for n in "12")
    recent.touch()
    stale.touch()
    os.utime(stale, (0, 0))
    with left.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        run("pack", source, pack)
    assert set(pack.parent.iterdir()) == {pack, left, recent}
    run("pack", source, pack.with_name("b.pack"))
    assert not left.exists()


@pytest.mark.parametrize("step", [0, 1, "commit"])
@pytest.mark.parametrize("fault", FAULTS)
def test_every_write_of_a_folder_can_fail(step, fault, tmp_path):
    before, folder, outcomes = tmp_path / "before", tmp_path / "folder", set()
    save_folder(before, 1, 3)
    for part in {0, 1} - {step}:
        assert save(before, 2, 2, part).returncode == 0
    for env in sweep(tmp_path, call="write,sync,rename", path=folder, **FAULTS[fault]):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(before, folder)
        status = save(folder, 2, 2, step, env=env).returncode
        assert status in (0, 2, -signal.SIGKILL)
        if step != "commit":
            assert spec_reader.read(folder) == saved(1, 3)
            status = save(folder, 2, 2, "commit").returncode
        found = spec_reader.read(folder)
        assert found == saved(2, 2) or (status and found == saved(1, 3))
        run("verify", folder)
        outcomes.add(found[1]["step"])
    assert len(outcomes) == 2
    assert len(os.listdir(folder)) == 3
