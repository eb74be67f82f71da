"""Folders of per-rank packs."""

import itertools
import json
import os
import shutil

import pytest
from pack import spec_reader
from pack.helpers import flip, rewrite, save, save_folder, saved
from support import corpus_case, refusal, run


def part(folder, save_id, number):
    return folder / f"part-{save_id:016x}-{number:05}.pack"


@pytest.fixture
def folder(tmp_path):
    save_folder(tmp_path / "folder", 1, 3)
    return tmp_path / "folder"


def test_parts_join(folder):
    assert spec_reader.read(folder) == saved(1, 3)
    assert run("cat", folder, "rows").stdout == saved(1, 3)[0]["rows"][2]
    manifest = json.loads(run("ls", folder, "--json").stdout)
    assert manifest["format"] == "pack"
    assert [len(tensor["chunks"]) for tensor in manifest["tensors"].values()] == [3, 1]


def test_nothing_shows_before_the_commit(tmp_path):
    assert save(tmp_path, 1, 1, 0).returncode == 0
    assert "not a checkpoint" in refusal("cat", tmp_path, "rows")
    assert "not a checkpoint" in refusal("cat", part(tmp_path, 1, 0), "rows")
    assert "holds none" in refusal("verify", tmp_path)


def test_commit_deletes_only_older_parts(folder):
    others = {"notes.txt", "mine.pack", "part-1-0.pack"}
    for name in others:
        (folder / name).write_text("keep")
    save_folder(folder, 2, 1)
    assert set(os.listdir(folder)) == others | {"pack.commit", part(folder, 2, 0).name}
    assert run("cat", folder, "step").stdout.strip() == b"2"


def test_abandoned_saves_do_not_pile_up(folder):
    for save_id in range(2, 9):
        assert save(folder, save_id, 2, 0).returncode == 0
    assert len(list(folder.glob("*-00000.pack"))) == 3
    assert spec_reader.read(folder) == saved(1, 3)


def new_id(folder):
    return int(save(folder, 0, 0, "id").stdout)


@pytest.mark.parametrize("order", sorted(set(itertools.permutations("oonn"))), ids="".join)
def test_the_newer_of_two_overlapping_saves_survives(folder, order):
    ids = {"o": new_id(folder), "n": new_id(folder)}
    steps = {which: iter([0, "commit"]) for which in ids}
    done = [(which, save(folder, ids[which], 1, next(steps[which]))) for which in order]
    assert [step.stderr for which, step in done if which == "n"] == ["", ""]
    assert int(run("cat", folder, "step").stdout) == ids["n"]
    assert set(os.listdir(folder)) == {"pack.commit", part(folder, ids["n"], 0).name}
    if order[-1] == "o":
        assert "a save that began after this one has finished" in done[-1][1].stderr


def test_a_slow_save_deletes_no_later_ones(folder):
    first, *later = (new_id(folder) for _ in range(3))
    for save_id in (*later, first):
        assert save(folder, save_id, 1, 0).returncode == 0
    for save_id in (first, *later):
        assert save(folder, save_id, 1, "commit").returncode == 0


def test_ids_grow_though_the_clock_is_behind(folder):
    ahead = new_id(folder) + 10**9
    save_folder(folder, ahead, 1)
    assert new_id(folder) > ahead


def test_ids_of_ones_own_may_come_in_any_order(folder):
    for save_id in new_id(folder), 9, 4:
        save_folder(folder, save_id, 1)
        assert set(os.listdir(folder)) == {"pack.commit", part(folder, save_id, 0).name}


def test_a_committed_save_is_not_rewritten(folder):
    assert "already committed" in save(folder, 1, 2, 0).stderr


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: os.truncate(path, 5000), "truncated"),
        (lambda path: flip(path, -137), "index does not match"),
        (lambda path: shutil.copy(part(path.parent, 1, 1), path), "not the part that its name"),
        (lambda path: shutil.copy(part(path.parent, 2, 0), path), "not the part that its name"),
        (lambda path: save(path.parent, 2, 5, 1), "disagree about its dtype or shape"),
    ],
)
def test_commit_checks_the_parts(folder, spoil, cause):
    for number in (0, 1):
        save(folder, 2, 2, number)
    spoil(part(folder, 2, 1))
    message = save(folder, 2, 2, "commit").stderr
    assert cause in message
    assert part(folder, 2, 1).name in message
    assert spec_reader.read(folder) == saved(1, 3)


def test_commit_refuses_holes(folder):
    save(folder, 2, 2, 0)
    assert "'rows': its chunks do not cover it" in save(folder, 2, 1, "commit").stderr


def test_a_save_that_would_be_hidden_is_refused(tmp_path):
    folder = shutil.copytree(corpus_case("dcp_single")[0], tmp_path / "dcp")
    assert "holds a DCP checkpoint" in save(folder, 1, 1, 0).stderr


def test_a_replaced_part_is_noticed(folder):
    rewrite(part(folder, 1, 2), lambda _, index: index.append(0))
    assert "not the part that was committed" in refusal("cat", folder, "rows")


def test_verify_reads_replicas(folder):
    flip(part(folder, 1, 2), 4096 + 65536)
    assert run("cat", folder, "replica").stdout == saved(1, 3)[0]["replica"][2]
    assert f"{part(folder, 1, 2)}: frame 1 " in run("verify", folder, status=1).stdout.decode()
