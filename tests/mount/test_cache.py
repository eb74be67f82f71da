"""warm, evict and status, and long calls that must leave the mount usable."""

import errno
import os
import signal
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from faults.inject import faulty
from mount.kit import (
    CANCEL,
    MIB,
    PROGRESS,
    VIEWS,
    WARM,
    filled,
    heed_signals,
    ioctl,
    is_idle,
    names,
    noise,
    opened,
    read_direct,
    save,
    status,
)
from support import CKPTFS, mounted, refusal, run, wait_until

WEIGHTS = noise(1, 6 * MIB)


@pytest.fixture
def steps(tmp_path):
    for step in (1, 2):
        save(tmp_path / f"run/{step}/model.safetensors", w=WEIGHTS + step)
    run("evict", tmp_path / "run")
    return tmp_path / "run"


def rows(path, key):
    return {os.path.basename(row["path"]): row[key] for row in status(path)["checkpoints"]}


def test_warm_holds_until_evict(mount, steps):
    point = mount(steps)
    run("warm", point)
    assert rows(point, "held").keys() == {"1", "2"}
    assert min(rows(point, "held").values()) >= WEIGHTS.nbytes
    before = status(point)
    assert read_direct(point / "1/tensors/w") == (WEIGHTS + 1).tobytes()
    after = status(point)
    assert after["disk_bytes"] == before["disk_bytes"]
    assert after["cache_bytes"] - before["cache_bytes"] >= WEIGHTS.nbytes
    run("evict", point / "1")
    assert rows(point, "held").keys() == {"2"}
    text = run("status", point).stdout.decode()
    assert f"{point}/2" in text and "cache hits" in text
    run("evict", point)
    assert status(point)["cached"] == 0


def test_a_second_host_load_comes_from_the_cache(mount, steps):
    point = mount(steps / "1", "io=direct")
    for _ in range(2):
        run("load", point, "--device", "cpu")
    assert WEIGHTS.nbytes <= status(point)["disk_bytes"] < 1.1 * WEIGHTS.nbytes


def test_evict_drops_the_kernels_copy_too(mount, steps):
    point = mount(steps / "1")

    def served():
        before = status(point)["delivered_bytes"]
        assert (point / "tensors/w").read_bytes() == (WEIGHTS + 1).tobytes()
        return status(point)["delivered_bytes"] - before >= WEIGHTS.nbytes

    assert [served(), served()] == [True, False]
    run("evict", point)
    assert served()


def test_what_does_not_fit_is_refused_and_leaves_the_rest(mount, steps):
    point = mount(steps, "cache=40M")
    run("warm", point / "1")
    assert "cache" in refusal("warm", point / "2")
    assert rows(point, "held").keys() == {"1"}


def test_a_replaced_checkpoint_is_let_go(mount, steps):
    point = mount(steps)
    run("warm", point / "1")
    save(steps / "1/model.safetensors", w=filled(7))
    wait_until(lambda: status(point / "2")["held"] == 0)


def test_the_page_cache_on_a_plain_path(steps):
    assert max(rows(steps, "cached").values()) < WEIGHTS.nbytes / 2
    run("warm", steps / "2")
    cached = rows(steps, "cached")
    assert cached["1"] < WEIGHTS.nbytes / 2
    assert cached["2"] == rows(steps, "size")["2"] == (steps / "2/model.safetensors").stat().st_size
    assert str(steps / "2") in run("status", steps).stdout.decode()


def test_refusals(mount, steps, tmp_path):
    (tmp_path / "empty").mkdir()
    (steps / "1/model.safetensors").write_bytes(b"<html>")
    point = mount(steps)
    for command in ("warm", "evict", "status"):
        assert "holds no checkpoint" in refusal(command, tmp_path / "empty")
        assert "No such file" in refusal(command, tmp_path / "absent")
        assert "name its directory" in refusal(command, point / "2/tensors")
    assert "1 of 2 checkpoints failed" in refusal("warm", point)
    assert rows(point, "held").keys() == {"2"}


@pytest.fixture
def slow(tmp_path):
    """A mount in which warming `large` takes minutes."""
    source, point = tmp_path / "run", tmp_path / "mount"
    save(source / "small/model.safetensors", w=filled(1))
    file = save(source / "large/model.safetensors")
    header = b'{"w":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}' % (1 << 30, 1 << 30)
    file.write_bytes(struct.pack("<Q", len(header)) + header)
    os.truncate(file, file.stat().st_size + (1 << 30))
    delays = faulty(delay_us=100_000, no_uring=1, path="/large/")
    options = "threads=1,queue_depth=1,block_size=256K,io=direct,cache=2G"
    with mounted(source, point, options, env=delays) as daemon:
        yield point, daemon


def running(point):
    return status(point / "small")["running_loads"]


def test_many_running_calls_hold_nothing_up_and_can_be_cancelled(slow):
    point, _ = slow
    with opened(point / "large") as fd, ThreadPoolExecutor(24) as pool:
        calls = [pool.submit(ioctl, fd, WARM) for _ in range(24)]
        wait_until(lambda: running(point) == 24)
        assert names(point / "small") == VIEWS
        assert (point / "small/tensors/w").read_bytes() == filled(1).tobytes()
        wait_until(lambda: struct.unpack_from("QQ", ioctl(fd, PROGRESS)[1])[1] == 24 << 30)
        assert ioctl(fd, CANCEL)[0] == 0
        assert {call.result()[0] for call in calls} == {errno.ECANCELED}
        assert ioctl(fd, PROGRESS)[1] == bytes(32)
    assert (running(point), status(point)["held"]) == (0, 0)


def test_a_signal_interrupts_a_call(slow):
    point, _ = slow
    main = threading.get_ident()

    def interrupt():
        wait_until(lambda: running(point) == 1)
        signal.pthread_kill(main, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    with opened(point / "large") as fd, ThreadPoolExecutor(1) as pool:
        pool.submit(interrupt)
        assert ioctl(fd, WARM)[0] == errno.EINTR
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("program", [[CKPTFS, "warm", ""], ["cat", "stats/w"]])
def test_a_stopped_caller_leaves_nothing_behind(slow, program, number):
    point, _ = slow
    command = [*program[:-1], point / "large" / program[-1]]
    caller = subprocess.Popen(command, preexec_fn=heed_signals)
    wait_until(lambda: running(point) == 1)
    caller.send_signal(number)
    assert caller.wait(30) == -number
    wait_until(lambda: is_idle(point))
