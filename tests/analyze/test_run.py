"""A run, as ls, stats, diff and verify show it."""

import argparse
import json
import shutil

import numpy as np
import pytest
from analyze.files import report, save
from safetensors.numpy import load_file
from support import ROOT, corpus_case, run

TRAINER = ROOT / "tests/deepspeed/fixtures/trainer-z3-w2"


def rows_of(*args, status=0):
    """By the first cell."""
    lines = run(*args, status=status).stdout.decode().splitlines()
    return {line.split()[0]: line.split()[1:] for line in lines if line}


def norm_of(*arrays):
    return np.linalg.norm(np.concatenate([it.ravel() for it in arrays]).astype("f8"))


@pytest.fixture
def diverged(tmp_path):
    """Steps 2 to 12. The weights blow up before step 8, and the last has a NaN."""
    draw, steps = np.random.default_rng(0), {}
    weights = {"a": draw.standard_normal((5, 700), "f4"), "b": np.ones(3, "f2")}
    for step in range(2, 14, 2):
        move = 5 if step == 8 else 0.01
        weights = weights | {"a": weights["a"] + move * draw.standard_normal((5, 700), "f4")}
        if step == 12:
            weights["a"][0, 0] = np.nan
        others = {"count": np.array(step), "optimizer.a.exp_avg": np.full(9, 1e9 * step, "f4")}
        folder = tmp_path / f"checkpoint-{step}"
        save(folder / "model.safetensors", weights | others)
        shutil.copy(corpus_case("pt_training")[0], folder / "optimizer.pt")
        steps[str(folder)] = weights
    return steps


def test_stats_shows_a_blow_up_before_the_first_nan(tmp_path, diverged):
    found = {it["path"]: it for it in report("stats", tmp_path, status=1)["checkpoints"]}
    rows, paths = rows_of("stats", tmp_path, status=1), list(diverged)
    assert [name for name in rows if name.startswith("/")] == paths
    for before, path in zip([None, *paths], paths[:-1], strict=False):
        weights = diverged[path]
        assert found[path]["norm"] == pytest.approx(norm_of(*weights.values()), 1e-12)
        assert float(rows[path][-2]) == pytest.approx(found[path]["norm"], 1e-5)
        if before:
            distance = norm_of(weights["a"].astype("f8") - diverged[before]["a"])
            assert found[path]["distance"] == pytest.approx(distance, 1e-12)
            assert float(rows[path][-1]) == pytest.approx(distance, 1e-5)
    assert rows[paths[0]][-1] == "-" and rows[paths[-1]][-2:] == ["-", "-"]
    assert rows["The"][-1] == f"{tmp_path}/checkpoint-8."


def test_a_nan_in_a_part_counts_for_its_step(tmp_path):
    save(tmp_path / "step1/model.safetensors", {"w": np.ones(2, "f4")})
    save(tmp_path / "step1/ema/model.safetensors", {"w": np.full(3, np.nan, "f4")})
    rows = rows_of("stats", tmp_path, status=1)
    assert rows[str(tmp_path / "step1")][2:] == ["2", "1", "3", "0", "1.41421", "-"]


def test_each_checkpoint_is_measured_from_its_own_kind(tmp_path):
    for step in 9, 10:
        for kind, value in ("actor", step), ("critic", 100 * step):
            save(tmp_path / f"step{step}/{kind}/model.safetensors", {"w": np.full(1, value, "f4")})
    found = report("stats", tmp_path)["checkpoints"]
    assert [it["distance"] for it in found[2:]] == [1, 100]


def test_a_final_model_is_measured_from_deepspeeds_last_step(tmp_path):
    folder = shutil.copytree(TRAINER / "run", tmp_path / "run")
    weights = load_file(TRAINER / "expected.safetensors")
    del weights["lm_head.weight"]
    save(folder / "model.safetensors", {name: 3 * it for name, it in weights.items()})
    rows, norm = rows_of("stats", folder), norm_of(*weights.values())
    assert float(rows[str(folder / "checkpoint-2")][-2]) == pytest.approx(norm, 1e-5)
    assert float(rows[str(folder)][-1]) == pytest.approx(2 * norm, 1e-5)
    assert "module.model.norm.weight" in rows_of("stats", folder / "checkpoint-2")


def test_ls_lists_the_steps_beside_a_final_model(tmp_path, diverged):
    save(tmp_path / "model.safetensors", {"final": np.ones(2, "f4")})
    rows = rows_of("ls", tmp_path)
    assert "final" in rows
    assert [name for name in rows if name.startswith("/")] == [*diverged, str(tmp_path)]
    assert rows[str(tmp_path / "checkpoint-2")][-2:] == ["with", "optimizer.pt"]
    found = report("ls", tmp_path)
    assert list(found["tensors"]) == ["final"] and len(found["checkpoints"]) == 13


def test_ls_lists_the_steps_whatever_is_damaged(tmp_path, diverged):
    (tmp_path / "model.safetensors").write_bytes(b"")
    (tmp_path / "checkpoint-4/optimizer.pt").write_bytes(b"")
    rows = rows_of("ls", tmp_path)
    assert rows.keys() > diverged.keys()
    assert "empty" in rows[str(tmp_path)]
    assert "empty" in rows[str(tmp_path / "checkpoint-4/optimizer.pt")]


@pytest.mark.torch
def test_ls_shows_short_values(tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    state = {f"extra_{n:03}": n for n in range(100)} | {"step": 500, "note": "x" * 100}
    state |= {"w": torch.ones(1), "name": "a\x1b[2J"}
    dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    torch.save(state, tmp_path / "file")
    for source in "dcp", "file":
        rows = rows_of("ls", tmp_path / source)
        assert [rows[name] for name in ("step", "note", "name")] == [["500"], [], ['"a\\u001b[2J"']]


def test_diff_totals_the_changed_elements(tmp_path):
    same, moved = np.ones(150, "f4"), np.arange(50, dtype="f4")
    a = save(tmp_path / "a", {"same": same, "moved": moved, "alone": same})
    b = save(tmp_path / "b", {"same": same, "moved": np.maximum(moved, 5)})
    assert b"5 of 200 elements do not match (2.5%).\n" in run("diff", a, b, status=1).stdout
    found = report("diff", a, b, status=1)
    assert (found["mismatches"], found["elements"]) == (5, 200)


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        ("global_step2", "DeepSpeed's folder"),
        ("latest", "latest"),
        ("rng_state_1.pth", "rng_state"),
        ("trainer_state.json", "trainer_state.json"),
    ],
)
def test_verify_misses_a_file_of_a_deepspeed_step(tmp_path, lost, named):
    step = shutil.copytree(TRAINER / "run", tmp_path / "run") / "checkpoint-2"
    (step / lost).rename(tmp_path / lost)
    assert named in run("verify", step.parent, status=1).stdout.decode()


@pytest.fixture
def step(tmp_path):
    folder = tmp_path / "checkpoint-2"
    save(folder / "model.safetensors", {"w": np.ones(2, "f4")})
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": [{"loss": np.nan}]}))
    for name in "optimizer.pt", "scheduler.pt", "rng_state.pth":
        shutil.copy(corpus_case("pt_training")[0], folder / name)
    return folder


@pytest.mark.parametrize(
    "lost", ["optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"]
)
def test_verify_misses_a_file_of_a_trainer_step(step, lost):
    shutil.copy(corpus_case("pt_training")[0], step / "training_args.bin")
    run("verify", step)
    (step / lost).unlink()
    assert f"step lacks {lost}" in run("verify", ".", status=1, cwd=step).stdout.decode()


def test_verify_notices_a_state_that_is_cut_short(step):
    (step / "trainer_state.json").write_text('{"log_history": [{"loss": 1')
    assert b"a whole trainer_state.json" in run("verify", step, status=1).stdout


@pytest.mark.torch
def test_verify_knows_what_the_trainer_was_told_to_save(step, mount):
    import torch

    for name in "optimizer.pt", "scheduler.pt", "rng_state.pth":
        (step / name).unlink()
    for only_model in True, False:
        torch.save(argparse.Namespace(save_only_model=only_model), step / "training_args.bin")
        run("verify", step, status=0 if only_model else 1)
    run("verify", mount(step.parent))
    run("verify", step.rename(step.with_name("final")))
