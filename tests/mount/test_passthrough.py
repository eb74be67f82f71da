"""With passthrough=SIZE, the kernel reads a model's large files from whole copies in memory."""

import contextlib
import ctypes
import errno
import mmap
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from faults.inject import faulty
from mount.kit import (
    MIB,
    foreground,
    libc,
    needs_root,
    noise,
    opened,
    publish,
    read_direct,
    read_mapped,
    safetensors_bytes,
    save,
    save_columns,
    status,
)
from safetensors.numpy import load
from support import CKPTFS, HAS_PASSTHROUGH, mounted, run, wait_until

pytestmark = [needs_root, pytest.mark.skipif(not HAS_PASSTHROUGH, reason="needs Linux 6.9")]

WEIGHTS = noise(1, 1500, 2048)
SHARD = "safetensors/model.safetensors"
ROOMY, FOR_ONE = "passthrough=64M", "passthrough=16M"


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "model/model.safetensors", w=WEIGHTS)


def weights_in(fd):
    data = os.pread(fd, os.fstat(fd).st_size, 0)
    return load(data)["w"]


def copies(point):
    return status(point)["passthrough"] // WEIGHTS.nbytes


def delivered(point):
    return status(point)["delivered_bytes"]


def evict(point, still_open=0):
    wait_until(lambda: status(point)["open_handles"] == still_open + 1)
    run("evict", point)


def slow(model):
    """Filling takes seconds."""
    return {"env": faulty(delay_us=300_000, path=model, no_uring=1)}


@pytest.mark.parametrize("kind", ["plain", "columns", "compressed"])
def test_every_way_to_read_gives_the_model_from_one_copy(mount, model, tmp_path, kind):
    source = model
    if kind == "columns":
        source = save_columns(tmp_path / "columns", "w", WEIGHTS, 3)
    elif kind == "compressed":
        run("pack", model, source := tmp_path / "model.pack", "--compress")
    point = mount(source, ROOMY)
    (point / SHARD).open("rb").close()
    before = delivered(point)
    subprocess.run(["cp", point / SHARD, tmp_path / "copy"], check=True)
    with opened(point / SHARD) as fd, (tmp_path / "sent").open("wb") as sent:
        os.sendfile(sent.fileno(), fd, 0, 1 << 30)
    for data in (
        (point / SHARD).read_bytes(),
        read_direct(point / SHARD),
        read_mapped(point / SHARD),
        read_mapped(point / SHARD, mmap.MAP_PRIVATE),
        (tmp_path / "copy").read_bytes(),
        (tmp_path / "sent").read_bytes(),
    ):
        assert np.array_equal(load(data)["w"], WEIGHTS)
    assert (delivered(point), copies(point)) == (before, 1)


@pytest.mark.torch
@pytest.mark.slow
def test_transformers_gets_the_same_logits(mount, tmp_path):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(hidden_size=64, intermediate_size=150, num_hidden_layers=2)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    run("pack", tmp_path / "model", tmp_path / "model.pack", "--compress")
    point = mount(tmp_path / "model.pack", ROOMY)
    tokens = torch.arange(0, config.vocab_size, 1000)[None]
    wanted, found = (
        LlamaForCausalLM.from_pretrained(folder)(tokens).logits
        for folder in (tmp_path / "model", point / "safetensors")
    )
    assert torch.equal(found, wanted)
    assert status(point)["passthrough"] >= (point / SHARD).stat().st_size


def test_a_reader_cannot_change_the_copy(mount, model):
    point = mount(model, ROOMY)
    with opened(point / SHARD) as fd:
        with mmap.mmap(fd, 0, access=mmap.ACCESS_COPY) as private:
            private[-MIB:] = bytes(MIB)
        with pytest.raises(PermissionError):
            mmap.mmap(fd, 0, access=mmap.ACCESS_WRITE)
        assert np.array_equal(weights_in(fd), WEIGHTS)
    assert copies(point) == 1


def test_other_files_are_not_copied(mount, model):
    (model.parent / "config.json").write_text("{}")
    point = mount(model.parent, ROOMY)
    assert (point / "tensors/w").read_bytes() == WEIGHTS.tobytes()
    assert (point / "safetensors/config.json").read_text() == "{}"
    assert status(point)["passthrough"] == 0


def test_an_open_file_keeps_its_version_and_a_fresh_open_gets_the_new_one(mount, model):
    point = mount(model.parent, ROOMY)
    with opened(point / SHARD) as old:
        publish(model, safetensors_bytes({"w": WEIGHTS + 1}))
        with opened(point / SHARD) as new:
            assert np.array_equal(weights_in(new), WEIGHTS + 1)
        assert np.array_equal(weights_in(old), WEIGHTS)
    assert copies(point) == 2
    evict(point)
    assert copies(point) == 0


def test_a_copy_stays_while_it_is_open_or_mapped(mount, model):
    point = mount(model, ROOMY)
    libc.mmap.restype = ctypes.c_void_p
    with opened(point / SHARD) as fd:
        evict(point, still_open=1)
        assert copies(point) == 1
        # Python's own mapping would keep a descriptor.
        address = libc.mmap(None, MIB, mmap.PROT_READ, mmap.MAP_SHARED, fd, ctypes.c_long(0))
    evict(point)
    before = delivered(point)
    assert ctypes.string_at(address, MIB) == (point / SHARD).read_bytes()[:MIB]
    assert (delivered(point), copies(point)) == (before, 1)
    assert libc.munmap(ctypes.c_void_p(address), MIB) == 0
    evict(point)
    assert copies(point) == 0


def test_a_file_without_room_is_served_as_usual_for_as_long_as_it_is_open(mount, tmp_path):
    for step in 1, 2:
        save(tmp_path / f"run/step{step}/model.safetensors", w=WEIGHTS + step)
    point = mount(tmp_path / "run", FOR_ONE)
    first, second = (point / f"step{step}" / SHARD for step in (1, 2))
    assert np.array_equal(load(first.read_bytes())["w"], WEIGHTS + 1)
    with opened(first) as _, opened(second) as fd:
        assert np.array_equal(weights_in(fd), WEIGHTS + 2)
        assert copies(point) == 1
    with opened(first) as held:
        fd = os.open(second, os.O_RDONLY)
        assert np.array_equal(weights_in(held), WEIGHTS + 1)
    evict(point / "step1", still_open=1)
    assert np.array_equal(load(read_mapped(second))["w"], WEIGHTS + 2)
    assert copies(point) == 0
    os.close(fd)
    wait_until(lambda: status(point)["open_handles"] == 1)
    assert np.array_equal(load(read_mapped(second))["w"], WEIGHTS + 2)
    assert copies(point) == 1


@pytest.mark.slow
def test_an_idle_copy_makes_room_in_time(mount, tmp_path):
    for step in 1, 2:
        save(tmp_path / f"run/step{step}/model.safetensors", w=WEIGHTS + step)
    point = mount(tmp_path / "run", FOR_ONE)

    def passes_through(step):
        with opened(point / f"step{step}" / SHARD, os.O_DIRECT) as fd:
            before = delivered(point)
            assert np.array_equal(weights_in(fd), WEIGHTS + step)
            return delivered(point) == before

    assert passes_through(1)
    wait_until(lambda: passes_through(2))
    assert copies(point) == 1


@pytest.mark.slow
def test_a_file_that_can_never_fit_pushes_out_no_copy(mount, tmp_path):
    save(tmp_path / "run/small/model.safetensors", w=WEIGHTS)
    save(tmp_path / "run/large/model.safetensors", v=WEIGHTS, w=WEIGHTS)
    point = mount(tmp_path / "run", FOR_ONE)
    (point / "small" / SHARD).open("rb").close()
    time.sleep(10.5)
    (point / "large" / SHARD).open("rb").close()
    assert copies(point) == 1


def test_of_files_that_are_opened_together_one_gets_the_room(mount, tmp_path):
    weights = np.zeros(16 * MIB, np.int32)
    for step in range(4):
        save(tmp_path / f"run/step{step}/model.safetensors", w=weights)
    point, together = mount(tmp_path / "run", "passthrough=70M"), threading.Barrier(4)

    def touch(step):
        (point / f"step{step}" / SHARD).stat()
        together.wait()
        (point / f"step{step}" / SHARD).open("rb").close()

    with ThreadPoolExecutor(4) as pool:
        for _ in range(15):
            list(pool.map(touch, range(4)))
            assert status(point)["passthrough"] // weights.nbytes == 1
            evict(point)


def test_a_file_above_the_daemons_file_size_limit_is_served_as_usual(mount, model):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))

    point = mount(model, ROOMY, preexec_fn=limit)
    assert np.array_equal(load((point / SHARD).read_bytes())["w"], WEIGHTS)
    assert copies(point) == 0


def test_damage_fails_only_the_reads_that_meet_it(mount, model, tmp_path):
    run("pack", model, pack := tmp_path / "model.pack")
    data = bytearray(pack.read_bytes())
    data[data.index(WEIGHTS[-1, -16:].tobytes())] ^= 1
    pack.write_bytes(data)
    point = mount(pack, ROOMY)
    for _ in range(2):
        with opened(point / SHARD, os.O_DIRECT) as fd:
            start = os.fstat(fd).st_size - WEIGHTS.nbytes
            assert os.pread(fd, WEIGHTS[0].nbytes, start) == WEIGHTS[0].tobytes()
            with pytest.raises(OSError, match=os.strerror(errno.EIO)):
                os.pread(fd, 64, start + WEIGHTS.nbytes - 64)
    assert copies(point) == 0


def test_ranks_that_open_together_share_one_read(mount, model):
    point = mount(model, ROOMY, **slow(model))
    (point / SHARD).stat()
    before = delivered(point)
    with ThreadPoolExecutor(8) as pool:
        for data in pool.map(read_mapped, [point / SHARD] * 8):
            assert np.array_equal(load(data)["w"], WEIGHTS)
    assert delivered(point) - before == WEIGHTS.nbytes


# Through the C library, since Python would retry after EINTR.
SIGNALLED = """
import ctypes, os, signal, sys
signal.signal(signal.SIGUSR1, lambda *_: None)
fd = ctypes.CDLL(None).open(os.fsencode(sys.argv[1]), os.O_RDONLY)
sys.stdout.buffer.write(os.pread(fd, 1 << 30, 0))
"""


@pytest.mark.parametrize("signalled", [0, 1], ids=["the filler", "a waiter"])
def test_a_signal_ends_the_wait_and_the_file_opens_as_usual(mount, model, tmp_path, signalled):
    env = faulty(delay_us=1_000_000, path=model, no_uring=1, armed=tmp_path / "armed")
    point = mount(model, ROOMY, "threads=1", env=env)
    (point / SHARD).stat()
    (tmp_path / "armed").touch()
    readers = []
    for count in 1, 2:
        command = [sys.executable, "-c", SIGNALLED, point / SHARD]
        readers.append(subprocess.Popen(command, stdout=subprocess.PIPE))
        wait_until(lambda count=count: status(point)["running_loads"] == count)
    readers[signalled].send_signal(signal.SIGUSR1)
    wait_until(lambda: status(point)["running_loads"] < 2)
    (tmp_path / "armed").unlink()
    for reader in readers:
        assert np.array_equal(load(reader.communicate(timeout=60)[0])["w"], WEIGHTS)
    assert copies(point) == signalled


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_daemon_ends_while_it_fills(model, point, number):
    with foreground(model, point, f"-o{ROOMY},threads=1", **slow(model)) as daemon:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(["cat", point / SHARD], **quiet) as reader:
            wait_until(lambda: status(point)["running_loads"] == 1)
            daemon.send_signal(number)
            assert daemon.wait(30) == (0 if number == signal.SIGTERM else -number)
            assert reader.wait(30) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_idle_copies_go_with_the_daemon_though_the_mount_is_in_use(model, point, number):
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(foreground(model, point, f"-o{ROOMY}"))
        stack.enter_context(opened(point))
        (point / SHARD).open("rb").close()
        wait_until(lambda: status(point)["open_handles"] == 2)
        (tmpfs,) = (fd for fd in Path(f"/proc/{daemon.pid}/fd").iterdir() if fd.is_dir())
        copies_folder = stack.enter_context(opened(tmpfs))

        def is_empty():
            space = os.fstatvfs(copies_folder)
            return space.f_bfree == space.f_blocks

        assert not is_empty()
        daemon.send_signal(number)
        wait_until(is_empty, 10)


def test_stress_of_opens_evictions_and_too_little_room(tmp_path):
    small, point, done = WEIGHTS[:400], tmp_path / "mount", threading.Event()
    for step in range(4):
        save(tmp_path / f"run/step{step}/model.safetensors", w=small + step)

    def read(seed):
        choose = random.Random(seed).choice
        for _ in range(40):
            step, way = choose(range(4)), choose([read_mapped, read_direct])
            assert np.array_equal(load(way(point / f"step{step}" / SHARD))["w"], small + step)

    def keep_evicting():
        while not done.is_set():
            run("evict", point)

    with mounted(tmp_path / "run", point, "passthrough=8M"), ThreadPoolExecutor(5) as pool:
        evicting = pool.submit(keep_evicting)
        try:
            list(pool.map(read, range(4)))
        finally:
            done.set()
        evicting.result()
        evict(point)
        assert status(point)["passthrough"] == 0


@pytest.mark.parametrize(
    ("user", "options", "message"),
    [
        (0, "passthrough", "passthrough: needs a value"),
        (0, "passthrough=much", "passthrough: .*much"),
        (0, "passthrough=1G,run_as=4001:4001", "needs a daemon that runs as root"),
        (0, "run_as=4001:4001,passthrough=1G", "needs a daemon that runs as root"),
        (4001, "passthrough=1G", "needs a daemon that runs as root"),
    ],
)
def test_refusals(public, user, options, message):
    command = [shutil.copy(CKPTFS, public), "mount", "--dry-run", "source", "dir", "-o", options]
    done = subprocess.run(command, capture_output=True, text=True, user=user, check=False)
    assert done.returncode != 0
    assert re.search(message, done.stderr), done.stderr
