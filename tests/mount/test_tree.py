"""Folders of checkpoints."""

import os
import shutil
import subprocess

import pytest
from mount.kit import (
    VIEWS,
    descriptors,
    filled,
    memory_field,
    names,
    opened,
    save,
    save_indexed,
    save_shards,
    short_quarantine,
    status,
)
from support import corpus_case, mounted, refusal, run, wait_until


def first_value(checkpoint, name="w"):
    return int.from_bytes((checkpoint / "tensors" / name).read_bytes()[:4], "little")


def test_hundreds_of_steps_open_lazily_and_close_again(tmp_path):
    source, point = tmp_path / "run", tmp_path / "mount"
    ballast = {f"{'layer.' * 40}{n}": filled(0, 1) for n in range(500)}
    for step in range(300):
        save(source / f"step{step}/model.safetensors", w=filled(step), **ballast)
    with mounted(source, point, env=short_quarantine()) as daemon:
        subprocess.run(["ls", "-l", point], check=True, stdout=subprocess.DEVNULL)
        assert len(names(point)) == 300
        untouched = memory_field(daemon.pid, "RssAnon")
        for step in range(300):
            assert first_value(point / f"step{step}") == step
            if step == 50:
                early, files = memory_field(daemon.pid, "RssAnon"), descriptors(daemon.pid)
        # A catalog is 300 kB.
        wait_until(lambda: memory_field(daemon.pid, "RssAnon") - early < 250 * 50_000)
        assert untouched < early
        assert descriptors(daemon.pid) <= files + 4
        assert status(point)["open_checkpoints"] <= 16
        assert first_value(point / "step0") == 0


def test_nested_checkpoints_lie_beside_the_views(mount, tmp_path):
    source = save_indexed(tmp_path / "trainer", w=filled(1), v=filled(2))
    shutil.copy(corpus_case("pt_training")[0], source / "optimizer.pt")
    shutil.copytree(corpus_case("dcp_single")[0], source / "fsdp")
    save(source / "tensors/model.safetensors", w=filled(3))
    save(source / "tensors~/model.safetensors", w=filled(4))
    (source / "config.json").write_text("{}")
    (source / "train.log").write_text("loss 2.0")
    os.mkfifo(source / "pipe")
    (source / "logs").mkdir()
    (source / "logs/events").write_text("none")
    point = mount(source)
    assert names(point) == VIEWS | {"optimizer.pt", "fsdp", "tensors~", "tensors~~"}
    assert names(point / "optimizer.pt") == names(point / "fsdp") == VIEWS
    assert [first_value(point / name) for name in ("", "tensors~", "tensors~~")] == [1, 3, 4]
    assert (point / "safetensors/config.json").read_text() == "{}"
    for hidden in ["train.log", "pipe", "logs", "model-00001-of-00002.safetensors", "ERROR"]:
        assert not (point / hidden).exists()


def test_a_hub_cache(mount, tmp_path):
    repo = tmp_path / "hub/models--a--b"
    save(repo / "blobs/0123", w=filled(5))
    (repo / "blobs/4567").write_text('{"a": 1}')
    (repo / "snapshots/abc").mkdir(parents=True)
    (repo / "snapshots/abc/model.safetensors").symlink_to("../../blobs/0123")
    (repo / "snapshots/abc/config.json").symlink_to("../../blobs/4567")
    tree, single = mount(tmp_path / "hub"), mount(repo / "snapshots/abc/model.safetensors")
    for checkpoint in [tree / "models--a--b/snapshots/abc", single]:
        assert first_value(checkpoint) == 5
        assert (checkpoint / "safetensors/config.json").read_text() == '{"a": 1}'


def test_symlinks_are_followed_and_their_loops_left_out(mount, tmp_path):
    source = tmp_path / "run"
    save(source / "a/step1/model.safetensors", w=filled(1))
    save(tmp_path / "elsewhere/model.safetensors", w=filled(2))
    links = {"latest": "a/step1", "far": tmp_path / "elsewhere", "a/up": "..", "a/here": "."}
    links |= {"ping": "pong", "pong": "ping", "dangling": "nowhere", "a/step1/root": source}
    for name, target in links.items():
        (source / name).symlink_to(target)
    point = mount(source)
    found = {os.path.relpath(at, point) for at, _, files in os.walk(point) if "summary" in files}
    assert found == {"a/step1", "latest", "far"}
    assert [first_value(point / name) for name in ("latest", "far")] == [1, 2]


def test_a_damaged_checkpoint_says_why_and_spares_the_rest(mount, tmp_path):
    source = tmp_path / "run"
    for name in ("good", "cut", "lost"):
        save_indexed(source / name, w=filled(1), v=filled(2))
    shard = "model-00002-of-00002.safetensors"
    os.truncate(source / "cut" / shard, 500)
    (source / "lost" / shard).unlink()
    save(source / "lfs/model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\noid x\n"
    )
    point = mount(source)
    for name, words in {"cut": shard, "lost": "missing", "lfs": "git-lfs"}.items():
        assert names(point / name) == {"ERROR"}
        assert words in (point / name / "ERROR").read_text()
        assert words in refusal("ls", point / name)
    assert first_value(point / "good") == 1
    save_indexed(source / "cut", w=filled(3), v=filled(4))
    assert first_value(point / "cut") == 3
    assert names(point / "cut") == VIEWS


def test_unfinished_checkpoints_stay_hidden(mount, tmp_path):
    source = tmp_path / "run"
    shutil.copytree(corpus_case("dcp_shard1")[0], source / "dcp")
    (source / "dcp/.metadata").rename(source / "dcp/.metadata.tmp")
    save_shards(source / "hf", w=filled(1), v=filled(2))
    (source / "hf/model-00002-of-00002.safetensors").unlink()
    (source / "empty").mkdir()
    point = mount(source)
    assert names(point) == set()
    assert not (point / "dcp").exists()
    (source / "dcp/.metadata.tmp").rename(source / "dcp/.metadata")
    assert names(point) == {"dcp"}
    assert names(point / "dcp") == VIEWS


def test_a_selection_that_misses_one_checkpoint_spares_the_rest(mount, tmp_path):
    save(tmp_path / "run/1/model.safetensors", w=filled(1), v=filled(2))
    save(tmp_path / "run/2/model.safetensors", v=filled(2))
    point = mount(tmp_path / "run", "select=w")
    assert names(point / "1/tensors") == {"w"}
    assert "select=w" in (point / "2/ERROR").read_text()


@pytest.mark.parametrize("name", ["mount", "huggingface"])
def test_a_mount_inside_its_source(tmp_path, name):
    source = save_indexed(tmp_path / "model", w=filled(1), v=filled(2))
    save(source / "step/model.safetensors", w=filled(3))
    with mounted(source, source / name):
        assert names(source / name) == VIEWS | {"step"}
        assert first_value(source / name) == 1
        assert first_value(source / name / "step") == 3


def test_links_into_the_mount_do_not_hang(tmp_path):
    source, point = tmp_path / "run", tmp_path / "mount"
    save(source / "good/model.safetensors", w=filled(1))
    (source / "bad").mkdir()
    (source / "bad/model.safetensors").symlink_to(point / "bad/safetensors/model.safetensors")
    (source / "self").symlink_to(point / "self")
    (source / "config.json").symlink_to(point / "good/safetensors/config.json")
    with mounted(source, point):
        assert names(point) - {"ERROR"} == {"good", "bad"}
        assert "leads into the mount" in (point / "bad/ERROR").read_text()
        assert first_value(point / "good") == 1


def test_a_mount_over_its_source_is_refused(tmp_path):
    save(tmp_path / "run/step/model.safetensors", w=filled(1))
    (tmp_path / "link").symlink_to("run")
    for source in ["run", "run/step", "link/step/model.safetensors"]:
        assert "would hide" in refusal("mount", tmp_path / source, tmp_path / "run")
    run("ls", tmp_path / "run/step")


def test_a_listing_goes_on_in_another_handle(mount, tmp_path):
    """As an NFS or virtiofs server lists a folder."""
    for step in range(5):
        save(tmp_path / f"run/{step}/model.safetensors", w=filled(step))
    with opened(mount(tmp_path / "run")) as fd:
        os.lseek(fd, 4, os.SEEK_SET)
        assert os.listdir(fd) == ["2", "3", "4"]
