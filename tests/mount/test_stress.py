"""Many readers and loaders on a tiny cache, while one checkpoint keeps being replaced.

CKPTFS_SOAK_SECONDS=1200 pytest --timeout=0 -s tests/mount/test_stress.py   is the full soak.
"""

import collections
import errno
import itertools
import mmap
import os
import random
import re
import statistics
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mount.kit import (
    EVICT,
    MIB,
    WARM,
    descriptors,
    filled,
    holds_files_in,
    ioctl,
    is_idle,
    memory_field,
    noise,
    opened,
    publish,
    safetensors_bytes,
    save,
    save_columns,
    status,
)
from support import CKPTFS, mounted, run, wait_until

SOAK_SECONDS = float(os.environ.get("CKPTFS_SOAK_SECONDS", "0"))
MATRIX = noise(1, 1501, 2003)
DATA = MATRIX.tobytes()
LARGE = ["whole", "columns", "packed.pack"]
SMALL = 24  # more than stay open


def random_box(rng):
    rows, columns = (slice(*sorted(rng.sample(range(size + 1), 2))) for size in MATRIX.shape)
    return f"{rows.start}:{rows.stop},{columns.start}:{columns.stop}", MATRIX[rows, columns]


def read_ranges(point, rng):
    with opened(point / rng.choice(LARGE) / "tensors/w", rng.choice([0, os.O_DIRECT])) as fd:
        at, step = rng.choice([0, rng.randrange(len(DATA))]), rng.randrange(1, MIB)
        for offset in range(at, at + rng.randrange(1, 9) * step, step):
            assert os.pread(fd, step, offset) == DATA[offset : offset + step]


def map_a_box(point, rng):
    box, part = random_box(rng)
    path = point / rng.choice(LARGE) / "chunks/w" / box
    with opened(path) as fd, mmap.mmap(fd, 0, prot=mmap.PROT_READ) as mapping:
        assert mapping[:] == part.tobytes()


def load_a_box(point, rng):
    box, part = random_box(rng)
    assert run("cat", point / rng.choice(LARGE), "w", box).stdout == part.tobytes()


def kill_a_loader(point, rng):
    command = [CKPTFS, "load", point / rng.choice(LARGE), "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as loader:
        time.sleep(rng.random() / 20)
        loader.kill()


def read_a_step(point, rng):
    step = rng.randrange(SMALL)
    assert os.listdir(point / f"step{step}/tensors") == ["w"]
    assert (point / f"step{step}/tensors/w").read_bytes() == filled(step).tobytes()


def read_the_live_one(point, rng):
    """The step that it holds, or None if that was replaced meanwhile."""
    try:
        with opened(point / "live/tensors/w", rng.choice([0, os.O_DIRECT])) as fd:
            data = b"".join(iter(lambda: os.read(fd, MIB // 4), b""))
    except OSError as error:
        assert error.errno in (errno.ESTALE, errno.ENOENT)
        return None
    assert len(data) == MIB
    (step,) = np.unique(np.frombuffer(data, np.int32))
    return int(step)


def warm_and_evict(point, rng):
    with opened(point / rng.choice([*LARGE, "step0"])) as fd:
        assert ioctl(fd, WARM)[0] in (0, errno.ENOSPC)
        assert ioctl(fd, EVICT)[0] == 0


JOBS = [read_ranges] * 6 + [map_a_box, load_a_box, read_a_step, read_the_live_one] * 2
JOBS += [kill_a_loader, warm_and_evict]


def make_source(source):
    save(source / "whole/model.safetensors", w=MATRIX)
    save_columns(source / "columns", "w", MATRIX, 5)
    run("pack", source / "whole", source / "packed.pack", "--compress")
    for step in range(SMALL):
        save(source / f"step{step}/model.safetensors", w=filled(step))
    return save(source / "live/model.safetensors", w=filled(0, MIB // 4))


def growth(what, samples):
    """From the second quarter, when buffers and threads have been made, to the last."""
    quarter = len(samples) // 4
    early, late = map(statistics.median, (samples[quarter : 2 * quarter], samples[-quarter:]))
    print(what, early, late)
    return late - early


def test_stress_gives_no_wrong_byte_and_leaks_nothing(tmp_path):
    source, point = tmp_path / "run", tmp_path / "mount"
    live, stop, samples, steps_read = make_source(source), threading.Event(), [], set()

    def work(seed):
        rng, done = random.Random(seed), collections.Counter()
        for turn in itertools.count(seed):
            job = JOBS[turn % len(JOBS)]
            if step := job(point, rng):
                steps_read.add(step)
            done[job.__name__] += 1
            if stop.wait(rng.random() * 4 if SOAK_SECONDS else 0) and done.total() >= 4:
                return done
        return None

    with mounted(source, point, "cache=16M,io=direct") as daemon:
        with ThreadPoolExecutor(64) as pool:
            workers = [pool.submit(work, seed) for seed in range(64)]
            try:
                deadline = time.monotonic() + (SOAK_SECONDS or 8)
                # Most reads of the live one may fail, but not for ever.
                while len(samples) < 16 or time.monotonic() < deadline or len(steps_read) < 2:
                    assert time.monotonic() < deadline + 120, f"read only steps {steps_read}"
                    step = len(samples) + 1
                    publish(live, safetensors_bytes({"w": filled(step, MIB // 4)}))
                    samples.append((memory_field(daemon.pid, "RssAnon"), descriptors(daemon.pid)))
                    time.sleep(0.25)
            finally:
                stop.set()
            print(sum((worker.result() for worker in workers), collections.Counter()))
        wait_until(lambda: read_the_live_one(point, random.Random(0)) == step)
        wait_until(lambda: status(point)["open_handles"] == 1)
        run("evict", point)
        wait_until(lambda: status(point)["cached"] == 0)
        wait_until(lambda: is_idle(point))
        wait_until(lambda: not holds_files_in(daemon.pid, source))

    memory, files = zip(*samples, strict=True)
    assert growth("descriptors", files) <= 64
    # A sanitizer's own records grow with every thread that has ever run.
    if not re.search(rb"__[at]san_init", CKPTFS.read_bytes()):
        assert growth("memory", memory) <= (32 if SOAK_SECONDS else 128) * MIB
