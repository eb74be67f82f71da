"""Sources that change under the mount."""

import contextlib
import errno
import mmap
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mount.kit import (
    INDEX,
    MIB,
    VIEWS,
    filled,
    holds_files_in,
    manifest,
    names,
    opened,
    publish,
    safetensors_bytes,
    save,
    save_indexed,
    save_shards,
    status,
)
from support import mounted, run, wait_until

SHARD = "model-00001-of-00002.safetensors"


def values(path):
    return set(np.frombuffer(path.read_bytes(), np.int32).tolist())


def test_steps_appear_and_vanish_and_free_their_space(tmp_path):
    source, point = tmp_path / "run", tmp_path / "mount"
    source.mkdir()
    with mounted(source, point) as daemon:
        assert not (point / "1").exists()
        save_indexed(source / "1", w=filled(1), v=filled(1))
        assert names(point) == {"1"}
        run("warm", point)
        with opened(point / "1/tensors/w") as fd:
            assert os.pread(fd, 4, 0) == filled(1, 1).tobytes()
            shutil.rmtree(source / "1")
            assert names(point) == set()
            with pytest.raises(FileNotFoundError):
                (point / "1/tensors/w").read_bytes()
            wait_until(lambda: status(point)["cached"] == 0)
            wait_until(lambda: not holds_files_in(daemon.pid, source))


@pytest.mark.parametrize("as_file", [False, True])
def test_a_fresh_open_gets_the_new_generation_at_once(mount, tmp_path, as_file):
    file = save(tmp_path / "model/model.safetensors", w=filled(0), gone0=filled(0))
    point = mount(file if as_file else file.parent)
    for step in range(1, 20):
        assert values(point / "tensors/w") == {step - 1}
        tensors = {"w": filled(step, 1000 + step), f"gone{step}": filled(step)}
        publish(file, safetensors_bytes(tensors))
        first = [f"tensors/gone{step}", "tensors/w", "chunks/w/:"][step % 3]
        assert values(point / first) == {step}
        assert names(point / "tensors") == manifest(point)["tensors"].keys() == tensors.keys()


def test_a_moved_symlink_is_followed_at_once(mount, tmp_path):
    source = tmp_path / "run"
    for step in (1, 2):
        save(source / f"{step}/model/model.safetensors", w=filled(step, MIB))
    (source / "latest").symlink_to("1")
    point = mount(source)
    with opened(point / "latest/model/tensors/w") as old:
        (source / "next").symlink_to("2")
        (source / "next").rename(source / "latest")
        assert values(point / "latest/model/tensors/w") == {2}
        assert os.pread(old, 4 * MIB, 0) == filled(1, MIB).tobytes()


@pytest.mark.parametrize("flags", [0, os.O_DIRECT])
def test_an_old_handle_never_gets_new_bytes(mount, tmp_path, flags):
    file = save(tmp_path / "model.safetensors", w=filled(1, 16 * MIB))
    point = mount(file)
    with opened(point / "tensors/w", flags) as fd:
        assert os.pread(fd, 4, 0) == filled(1, 1).tobytes()
        save(file, w=filled(2, 16 * MIB))
        assert values(point / "tensors/w") == {2}
        assert os.fstat(fd).st_size == 64 * MIB
        with pytest.raises(OSError) as failure:
            os.pread(fd, 4, 60 * MIB)
        assert failure.value.errno == errno.ESTALE


def test_an_old_mapping_never_gets_new_bytes(mount, tmp_path):
    file = save(tmp_path / "model.safetensors", w=filled(1, 16 * MIB))
    point = mount(file)
    with opened(point / "tensors/w") as fd, mmap.mmap(fd, 0, prot=mmap.PROT_READ) as mapping:
        assert mapping[0] == 1
        save(file, w=filled(2, 16 * MIB))
        assert values(point / "tensors/w") == {2}
        assert mapping[4] == 1
        # Handing the page to the kernel gives an error where touching it would give SIGBUS.
        with pytest.raises(OSError) as failure, open(tmp_path / "copy", "wb", buffering=0) as f:
            f.write(memoryview(mapping)[60 * MIB :])
        assert failure.value.errno == errno.EFAULT


def test_shards_overwritten_under_old_metadata(mount, tmp_path):
    source = save_indexed(tmp_path / "run/a", w=filled(1), v=filled(1))
    for other in range(20):
        save(tmp_path / f"run/{other}/model.safetensors", w=filled(0))
    point = mount(tmp_path / "run")
    assert values(point / "a/tensors/v") == {1}
    for other in range(20):  # its catalog is closed meanwhile
        assert values(point / f"{other}/tensors/w") == {0}
    save(source / SHARD, w=filled(2))
    assert names(point / "a") == {"ERROR"}
    assert "being overwritten" in (point / "a/ERROR").read_text()
    with pytest.raises(FileNotFoundError):
        (point / "a/tensors/v").read_bytes()

    # One save ends and the next begins between two looks.
    save_indexed(source, w=filled(2), v=filled(2))
    later = (source / INDEX).stat().st_mtime_ns + 1
    os.utime(save(source / SHARD, w=filled(3)), ns=(later, later))
    assert names(point / "a") == {"ERROR"}

    save_indexed(source, w=filled(3), v=filled(3))
    assert values(point / "a/tensors/w") == values(point / "a/tensors/v") == {3}


def test_shards_without_an_index_change_all_or_none(mount, tmp_path):
    source = tmp_path / "a"
    save_shards(source, w=filled(1), v=filled(1))
    point = mount(source)
    assert values(point / "tensors/v") == {1}
    save(source / SHARD, w=filled(2))
    assert names(point) == {"ERROR"}
    assert f"{SHARD} has changed" in (point / "ERROR").read_text()
    save(source / "model-00002-of-00002.safetensors", v=filled(2))
    assert values(point / "tensors/w") == values(point / "tensors/v") == {2}


def test_files_that_only_share_a_folder_change_one_at_a_time(mount, tmp_path):
    source = save(tmp_path / "a/body1.safetensors", w=filled(1)).parent
    save(source / "head1.safetensors", v=filled(1))
    point = mount(source)
    save(source / "head1.safetensors", v=filled(2))
    assert values(point / "tensors/v") == {2}
    save(source / "head2.safetensors", u=filled(3))
    assert values(point / "tensors/u") == {3}


def test_a_new_folder_of_the_same_name_may_be_copied_in_any_order(mount, tmp_path):
    source = save_indexed(tmp_path / "a", w=filled(1), v=filled(1))
    point = mount(source)
    assert values(point / "tensors/w") == {1}
    save_indexed(tmp_path / "b", w=filled(2), v=filled(2))
    os.utime(tmp_path / "b" / INDEX, (0, 0))
    shutil.rmtree(source)
    (tmp_path / "b").rename(source)
    assert values(point / "tensors/w") == {2}


@pytest.mark.parametrize("name", [SHARD, INDEX])
def test_a_chmod_or_a_new_link_leaves_it_readable(mount, tmp_path, name):
    source = save_indexed(tmp_path / "a", w=filled(1), v=filled(2))
    point = mount(source)
    assert values(point / "tensors/v") == {2}
    (source / name).chmod(0o600)
    assert values(point / "tensors/w") == {1}
    os.link(source / name, tmp_path / "backup")
    assert values(point / "chunks/w/:") == {1}
    assert names(point) == VIEWS


@pytest.mark.parametrize("folder", [".", "huggingface", ".."])
def test_assets_that_come_later_appear(mount, tmp_path, folder):
    source = save(tmp_path / "a/model.safetensors", w=filled(1)).parent
    (source / "huggingface").mkdir()
    point = mount(source)
    assert "config.json" not in names(point / "safetensors")
    (source / folder / "config.json").write_text("{}")
    assert (point / "safetensors/config.json").read_text() == "{}"


def test_a_stray_file_disturbs_nothing(mount, tmp_path):
    source = save_indexed(tmp_path / "a", w=filled(1), v=filled(2))
    point = mount(source)
    run("warm", point)
    before = (point / "tensors/w").stat()
    (source / "notes.txt").write_text("good step")
    assert values(point / "tensors/w") == {1}
    assert (point / "tensors/w").stat().st_ino == before.st_ino
    assert status(point)["held"] > 0


SAVER = """
import itertools, shutil, sys, time, warnings
import torch, torch.distributed.checkpoint as dcp
warnings.simplefilter("ignore")
for step in itertools.count(1):
    state = {f"w{n}": torch.full((300_000,), step, dtype=torch.int32) for n in range(6)}
    for name in ("same", f"step{step}"):
        writer = dcp.FileSystemWriter(f"{sys.argv[1]}/{name}", thread_count=3, sync_files=False)
        dcp.save(state, storage_writer=writer)
    shutil.rmtree(f"{sys.argv[1]}/step{step - 2}", ignore_errors=True)
    time.sleep(step % 4 * 0.02)
"""


def by_model_file(checkpoint):
    data = (checkpoint / "safetensors/model.safetensors").read_bytes()
    return data[8 + int.from_bytes(data[:8], "little") :]


def by_tensor_files(checkpoint):
    with opened(checkpoint / "tensors") as folder, contextlib.ExitStack() as stack:
        flags = [os.O_RDONLY, os.O_RDONLY | os.O_DIRECT] * 3
        fds = []
        for n, flag in enumerate(flags):
            fds.append(os.open(f"w{n}", flag, dir_fd=folder))
            stack.callback(os.close, fds[-1])
        return b"".join(os.pread(fd, 1_200_000, 0) for fd in fds)


@pytest.mark.torch
@pytest.mark.slow
def test_readers_under_real_saves_get_one_step_or_an_error(mount, tmp_path):
    source = tmp_path / "run"
    source.mkdir()
    point, stop = mount(source), threading.Event()
    seen = {"same": set(), "step": set()}

    def read(way):
        while not stop.is_set():
            for name in names(point):
                try:
                    data = way(point / name)
                except OSError as error:
                    assert error.errno in (errno.ESTALE, errno.ENOENT)
                    continue
                if len(data) < 6 * 1_200_000:  # read() returns what it got before an error
                    continue
                steps = np.unique(np.frombuffer(data, np.int32)).tolist()
                assert len(steps) == 1
                assert name in ("same", f"step{steps[0]}")
                seen[name[:4]].add(steps[0])

    saver = subprocess.Popen([sys.executable, "-c", SAVER, source])
    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(read, way) for way in [by_model_file, by_tensor_files] * 2]
        try:
            ended = lambda: saver.poll() is not None or any(r.done() for r in readers)  # noqa: E731
            wait_until(lambda: ended() or min(map(len, seen.values())) >= 25, 300)
            assert saver.poll() is None
        finally:
            stop.set()
            saver.kill()
            saver.wait()
        for reader in readers:
            reader.result()
