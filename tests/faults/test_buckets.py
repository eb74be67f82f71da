"""Reading and writing in a bucket that is mounted through FUSE."""

import fcntl
import os
import random
import shutil

import pytest
from faults.inject import faulty
from formats.craft import contents, safetensors, write
from pack import spec_reader
from pack.helpers import save_folder, saved
from support import corpus_case, refusal, run

TENSORS = {"a": random.Random(0).randbytes(9_000_001), "b": b"2"}
SWITCHES = pytest.mark.parametrize("switches", [[], ["no-rename"]], ids=str)


@pytest.fixture
def model(tmp_path):
    files = {"model.safetensors": safetensors(TENSORS), "config.json": b"{}"}
    return write(tmp_path / "model", files)


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@SWITCHES
@pytest.mark.parametrize("exists", [False, True])
def test_export(model, store, bucket, switches, exists):
    if exists:
        (store / "out").mkdir()
    run("export", model, bucket(store, *switches) / "out")
    run("export", model, model.with_name("local"))
    assert os.listdir(store) == ["out"]
    assert tree(store / "out") == tree(model.with_name("local"))
    assert contents(store / "out") == TENSORS


@SWITCHES
@pytest.mark.parametrize("flags", [[], ["--compress"]], ids=str)
def test_pack(model, store, bucket, switches, flags):
    run("pack", model, bucket(store, *switches) / "a.pack", *flags)
    assert os.listdir(store) == ["a.pack"]
    assert contents(store / "a.pack") == TENSORS


def test_without_renaming_nothing_is_replaced(model, store, bucket):
    point = bucket(write(store, {"a.pack": b"old"}), "no-rename")
    assert "File exists" in refusal("pack", model, point / "a.pack")
    assert [path.read_bytes() for path in store.iterdir()] == [b"old"]


def test_a_folder_of_packs(store, bucket):
    folder = bucket(store) / "latest"
    for save_id in 1, 2:
        save_folder(folder, save_id, 2)
    assert spec_reader.read(store / "latest") == saved(2, 2)
    assert len(os.listdir(folder)) == 3


def test_an_export_that_is_killed_while_moving_is_no_checkpoint(model, store, bucket):
    point, whole = bucket(store), []
    for call in 2, 3:  # the first rename is that of the folder
        env = faulty(call="rename", at=call, kill=1)
        run("export", model, point / f"out{call}", env=env, status=-9)
        whole.append(os.listdir(store / f"out{call}"))
        assert "not a checkpoint" in refusal("ls", store / f"out{call}")
    assert whole == [[], ["config.json"]]


def test_an_export_that_fails_while_moving_leaves_nothing(model, store, bucket):
    refusal("export", model, bucket(store) / "out", env=faulty(call="rename", at=3, errno=5))
    assert os.listdir(store) == []


@pytest.mark.parametrize("command", ["pack", "export"])
def test_an_upload_that_fails_at_close_loses_nothing(model, store, bucket, command):
    old = {"out": b"old"} if command == "pack" else {}
    point = bucket(write(store, old), "failing-close")
    assert "Input/output error" in refusal(command, model, point / "out")
    assert {path.name: path.read_bytes() for path in store.iterdir()} == old


def test_a_writer_in_another_mount_is_left_alone(model, store, bucket):
    first, second = bucket(store), bucket(store)
    env = faulty(call="write", at=1, kill=1)
    run("export", model, first / "out", env=env, status=-9)
    (live,) = first.iterdir()
    for file in (store / live.name).iterdir():
        file.unlink()  # as before the first upload
    held = os.open(live, os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    run("export", model, second / "other")
    os.close(held)
    assert sorted(os.listdir(store)) == [live.name, "other"]
    run("export", model, first / "out")
    assert sorted(os.listdir(store)) == ["other", "out"]


def test_an_old_folder_stays_while_its_files_are_new(model, store, bucket):
    names = [f".ckptfs-tmp-0000000a-1-{n}" for n in "12"]
    write(store, {f"{name}/sub/file": b"" for name in names})
    os.utime(store / names[1] / "sub/file", (0, 0))
    run("export", model, bucket(store) / "out")
    assert sorted(os.listdir(store)) == [names[0], "out"]


@pytest.mark.parametrize("case", ["dcp_rank_metadata", "dcp_zstd", "st_hf_sharded"])
def test_an_upload_in_any_order_opens(store, bucket, case):
    source = corpus_case(case)[0]
    point = bucket(store)
    for age, file in enumerate(sorted(source.iterdir())):
        os.utime(shutil.copyfile(file, store / file.name), (age * 1000, age * 1000))
    assert contents(point) == contents(source)
