"""The daemon fills the kernel's cache of a shard ahead of a reader, if that costs no storage."""

import contextlib
import errno
import mmap
import os
import resource
import signal

import pytest
from faults.inject import faulty
from mount.kit import MIB, foreground, holds_files_in, libc, needs_root, noise, opened, save, status
from support import mounted, run, wait_until

WEIGHTS = noise(1, 24 * MIB)
SHARD = "safetensors/model.safetensors"
ENOUGH = 24 * MIB  # to set it off
SLACK = 16 * MIB  # for ordinary read-ahead
MNT_FORCE = 1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model") / "model.safetensors", w=WEIGHTS)


@contextlib.contextmanager
def partly_read(path, length=ENOUGH):
    with opened(path) as fd:
        for offset in range(8 * MIB, 8 * MIB + length, MIB):
            assert len(os.pread(fd, MIB, offset)) == MIB
        yield fd


def weights_in(fd):
    return os.pread(fd, WEIGHTS.nbytes, os.fstat(fd).st_size - WEIGHTS.nbytes)


def delivered(point):
    return status(point)["delivered_bytes"]


def open_files(point):
    """Less the one through which this asks."""
    return status(point)["open_handles"] - 1


def test_the_rest_of_a_warm_shard_arrives_unasked(mount, model):
    point = mount(model.parent)
    run("warm", point)
    before = delivered(point)
    with partly_read(point / SHARD) as fd:
        wait_until(lambda: delivered(point) - before >= WEIGHTS.nbytes and open_files(point) == 1)
        before = delivered(point)
        assert weights_in(fd) == WEIGHTS.tobytes()
        assert delivered(point) - before < SLACK


@pytest.mark.parametrize(
    ("warm", "file", "length"),
    [(True, SHARD, 4 * MIB), (True, "tensors/w", ENOUGH), (False, SHARD, ENOUGH)],
    ids=["a little", "no shard", "cold"],
)
def test_other_readers_get_little_more_than_they_ask_for(mount, model, warm, file, length):
    run("evict", model.parent)
    point = mount(model.parent)
    if warm:
        run("warm", point)
    before = delivered(point)
    with partly_read(point / file, length):
        wait_until(lambda: open_files(point) == 1)
        assert delivered(point) - before < length + SLACK


def test_rows_that_must_be_joined_are_left_to_the_read_ahead(mount, tmp_path):
    matrix = save(tmp_path / "matrix.safetensors", w=WEIGHTS.reshape(-1, 4096))
    run("pack", matrix, tmp_path / "columns.pack", "--ways=4", "--split=w=1")
    point = mount(tmp_path / "columns.pack")
    run("warm", point)
    before = delivered(point)
    with partly_read(point / SHARD):
        wait_until(lambda: open_files(point) == 1)
        assert delivered(point) - before < ENOUGH + SLACK


@pytest.fixture
def slowly(keep_cached):
    """How to mount a model so that a prefill is still under way when the reader has had enough."""

    def options(model):
        keep_cached(model)
        return {"env": faulty(delay_us=20_000, path=model)}

    return options


@needs_root
def test_roots_prefill_does_not_keep_the_mount_busy(model, point, slowly):
    with foreground(model, point, **slowly(model)) as daemon:
        with partly_read(point / SHARD):
            pass
        assert libc.umount(bytes(point)) == 0
        assert daemon.wait(30) == 0


@needs_root
def test_a_daemon_without_root_prefills_too(public, slowly):
    model, point = save(public / "model/model.safetensors", w=WEIGHTS), public / "mount"
    os.chown(model, 4001, 4001)
    with mounted(model.parent, point, "run_as=4001:4001,allow_other", **slowly(model)):
        with partly_read(point / SHARD):
            wait_until(lambda: delivered(point) >= WEIGHTS.nbytes and open_files(point) == 1)
        run("evict", point)
        with partly_read(point / SHARD):  # and the unmount follows at once
            pass


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_daemon_ends_in_the_midst_of_a_prefill(model, point, slowly, number):
    with foreground(model, point, **slowly(model)) as daemon, partly_read(point / SHARD):
        daemon.send_signal(number)
        assert daemon.wait(30) == (0 if number == signal.SIGTERM else -number)


@needs_root
def test_a_daemon_that_crashes_while_a_prefill_waits_for_it_ends(tmp_path, point):
    """The source has changed, so the prefill's open has the daemon read it anew, and slowly."""
    model, armed = save(tmp_path / "model/model.safetensors", w=WEIGHTS), tmp_path / "armed"
    env = faulty(delay_us=60_000_000, path=model, armed=armed)
    with foreground(model, point, env=env) as daemon, opened(point / SHARD) as fd:
        resource.prlimit(daemon.pid, resource.RLIMIT_CORE, (0, 0))
        model.touch()
        armed.touch()
        for _ in range(ENOUGH // mmap.PAGESIZE):
            with pytest.raises(OSError, match="Stale"):
                os.pread(fd, 1, MIB)
        try:
            wait_until(lambda: holds_files_in(daemon.pid, model.parent))
            daemon.send_signal(signal.SIGABRT)
            assert daemon.wait(30) == -signal.SIGABRT
        finally:
            libc.umount2(bytes(point), MNT_FORCE)


def test_a_prefill_brings_no_bytes_of_a_newer_version(tmp_path, slowly):
    model, point = save(tmp_path / "model/model.safetensors", w=WEIGHTS), tmp_path / "mount"
    newer = (WEIGHTS + 1).tobytes()
    with mounted(model.parent, point, **slowly(model)), partly_read(point / SHARD) as fd:
        with model.open("r+b") as file:
            file.seek(-len(newer), os.SEEK_END)
            file.write(newer)
        wait_until(lambda: open_files(point) == 1)
        start = os.fstat(fd).st_size - WEIGHTS.nbytes
        for offset in range(0, WEIGHTS.nbytes, MIB):
            try:
                data = os.pread(fd, 4, start + offset)
            except OSError as error:
                assert error.errno == errno.ESTALE
            else:
                assert WEIGHTS[offset // 4].tobytes().startswith(data)
