"""The Saver in one process."""

import copy
import errno
import gc
import json
import os
import shutil
import subprocess
import sys
import threading

import ckptfs
import pytest
import torch
from faults.inject import faulty
from python.helpers import DEVICE, assert_same, python
from support import ROOT, run
from torch import nn

pytestmark = pytest.mark.torch


def make_job(seed=0, width=300):
    torch.manual_seed(seed)
    layers = nn.Linear(width, 2 * width), nn.BatchNorm1d(2 * width), nn.Linear(2 * width, width)
    model = nn.Sequential(*layers).to(DEVICE)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters()), "step": 0}


def train(job):
    model = job["model"]
    model(torch.randn(8, model[0].in_features, device=DEVICE)).square().mean().backward()
    job["optim"].step()
    job["optim"].zero_grad()
    job["step"] += 1


def state_of(job):
    return copy.deepcopy({k: v if k == "step" else v.state_dict() for k, v in job.items()})


def assert_resumes(path, want, width=300):
    job = make_job(1, width)
    ckptfs.load_into(job, path)
    assert_same(state_of(job), want)


def steps(folder):
    return sorted(os.listdir(folder))


@pytest.fixture
def held(monkeypatch):
    """The background thread stops before it commits, until this event is set."""
    release, commit = threading.Event(), ckptfs._steps.NewStep.commit
    monkeypatch.setattr(
        ckptfs._steps.NewStep, "commit", lambda *args: release.wait() and commit(*args)
    )
    yield release
    release.set()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("staging", "compress"), [(None, True), ("6M", False), (0, True)])
def test_each_step_holds_its_own_values(tmp_path, overlap, staging, compress):
    job, wanted = make_job(width=700), {}
    optimizer = job["optim"] if overlap else None
    with ckptfs.Saver(tmp_path, optimizer=optimizer, staging=staging, compress=compress) as saver:
        for _ in range(3):
            wanted[f"step{job['step']}"] = state_of(job)
            saver.save(job, f"step{job['step']}")
            train(job)
        assert saver.staging_bytes <= {None: 64 << 20, "6M": 6 << 20, 0: 0}[staging]
    assert saver.staging_bytes == 0 and not job["optim"]._optimizer_step_pre_hooks
    assert steps(tmp_path) == [*wanted]
    for name, want in wanted.items():
        assert_resumes(tmp_path / name, want, 700)


def test_it_stores_what_save_does(tmp_path):
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets/config.json").write_text("{}")
    weight = torch.randn(400, 300, device=DEVICE)
    state = {"a": weight, "tied": weight, "t": weight.T, "none": weight[:0], 7: [1.5, {"b": "x"}]}
    state["numpy"] = weight.cpu().numpy().copy()
    ckptfs.save(state, tmp_path / "a.pack")
    with ckptfs.Saver(tmp_path / "run", assets=tmp_path / "assets") as saver:
        saver.save(state, "a")
        weight.zero_()
        state["numpy"][:], state[7][0] = 0, 0
        saver.save({}, "empty")
    run("diff", tmp_path / "a.pack", tmp_path / "run/a")
    got = ckptfs.load(tmp_path / "run/a")
    assert got["a"].data_ptr() == got["tied"].data_ptr()
    assert ckptfs.open(tmp_path / "run/a").assets["config.json"] == b"{}"
    assert ckptfs.load(tmp_path / "run/empty") == {}


def test_only_what_the_optimizer_alone_changes_is_copied_late():
    from ckptfs._steady import Steady

    model = nn.Sequential(nn.Embedding(4, 4, max_norm=1), nn.Linear(4, 4), nn.BatchNorm1d(4))
    model[1].bias.requires_grad = False
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(torch.tensor([0, 1])).sum().backward()
    optimizer.step()
    state = model.state_dict() | {"momentum": optimizer.state[model[1].weight]["momentum_buffer"]}
    steady = Steady([optimizer], [model])
    late = [name for name, it in state.items() if steady.admit(name, it)]
    assert late == ["1.weight", "2.weight", "2.bias", "momentum"]
    optimizer.param_groups[0]["capturable"] = True
    assert not Steady([optimizer], [model]).admit("", model[1].weight)


def test_a_change_outside_the_step_fails_the_save(tmp_path, monkeypatch):
    job, go, write = make_job(), threading.Event(), ckptfs.Saver._write
    monkeypatch.setattr(ckptfs.Saver, "_write", lambda *args: go.wait() and write(*args))
    with ckptfs.Saver(tmp_path, optimizer=[job["optim"]]) as saver:
        saver.save(job, "torn")
        nn.init.zeros_(job["model"][0].weight)
        go.set()
        with pytest.raises(RuntimeError, match=r"'model\.0\.weight' was changed outside"):
            saver.wait()
        saver.save(job, "whole")
        saver.wait_copied()
        nn.init.ones_(job["model"][0].weight)
    assert steps(tmp_path) == ["whole"]
    assert not ckptfs.load(tmp_path / "whole")["model.0.weight"].any()


def test_a_step_appears_when_durable_and_only_then_do_old_ones_go(tmp_path, held):
    with ckptfs.Saver(tmp_path, keep=1) as saver:
        assert saver.latest() is None
        held.set()
        saver.save({"step": 1}, "b")
        saver.wait()
        held.clear()
        saver.save({"step": 2}, "a")
        assert not (tmp_path / "a").exists() and saver.latest() == str(tmp_path / "b")
        held.set()
    assert steps(tmp_path) == ["a"] and saver.latest() == str(tmp_path / "a")


def test_the_program_may_add_files_to_a_step_at_any_time(tmp_path, held):
    with ckptfs.Saver(tmp_path, keep=1) as saver:
        saver.save({"step": 1}, "1")
        (tmp_path / "1").mkdir()
        (tmp_path / "1/notes.txt").write_text("mine")
        held.set()
        saver.wait()
        assert ckptfs.load(saver.latest()) == {"step": 1}
        saver.save({"step": 2}, "2")
    assert steps(tmp_path) == ["1", "2"] and steps(tmp_path / "1") == ["notes.txt"]


def test_keep_spares_all_that_a_saver_did_not_write_there(tmp_path):
    import torch.distributed.checkpoint as dcp

    for step in 1, 2, 3:  # as by a job that is restarted
        with ckptfs.Saver(tmp_path) as saver:
            saver.save({"step": step}, f"step{step}")
    shutil.copytree(tmp_path / "step1", tmp_path / "best")
    (tmp_path / "link").symlink_to("step3")
    ckptfs.save({"step": 0}, tmp_path / "step0")
    with pytest.warns(UserWarning):
        dcp.save({"step": -2}, storage_writer=ckptfs.dcp.Writer(tmp_path / "step2"))
    with ckptfs.Saver(tmp_path, keep=2) as saver:
        assert saver.latest() == str(tmp_path / "step3")
        saver.save({"step": 4}, "step4")
    assert steps(tmp_path) == ["best", "link", "step0", "step2", "step3", "step4"]
    assert [ckptfs.load(tmp_path / it)["step"] for it in steps(tmp_path)] == [1, 3, 0, -2, 3, 4]


def test_one_name_may_be_saved_again(tmp_path):
    with ckptfs.Saver(tmp_path, keep=2) as saver:
        for step, name in enumerate(["last", "best", "last", "last"]):
            saver.save({"step": step}, name)
    assert ckptfs.load(saver.latest()) == {"step": 3} and len(steps(tmp_path / "last")) == 3
    assert ckptfs.load(tmp_path / "best") == {"step": 1}


def test_latest_goes_by_no_clock_and_passes_over_what_is_not_whole(tmp_path, caplog):
    with ckptfs.Saver(tmp_path) as saver:
        for name in "abcd":
            saver.save({"w": torch.ones(3)}, name)
    (tmp_path / "d/pack.commit").unlink()
    next((tmp_path / "c").glob("part-*")).unlink()
    assert saver.latest() == str(tmp_path / "b") and "part of the save is missing" in caplog.text
    note = next((tmp_path / "a").glob("saver-*"))
    note.write_text(json.dumps(json.loads(note.read_text()) | {"number": 9}))
    assert saver.latest() == str(tmp_path / "a")
    with ckptfs.Saver(tmp_path, keep=9) as saver:
        saver.save({}, "e")
    assert saver.latest() == str(tmp_path / "e") and not (tmp_path / "d").exists()


def test_savers_that_take_turns_in_a_folder_keep_one_order(tmp_path):
    with ckptfs.Saver(tmp_path) as usual, ckptfs.Saver(tmp_path) as rare:
        for name in "best", "1", "2", "3", "best":
            saver = rare if name == "best" else usual
            saver.save({}, name)
            saver.wait()
            assert usual.latest() == str(tmp_path / name)


def test_bad_input_is_refused_at_once_and_leaves_nothing(tmp_path):
    for wrong in {"keep": 0}, {"staging": "much"}, {"io": "fast"}:
        with pytest.raises(ValueError, match=next(iter(wrong))):
            ckptfs.Saver(tmp_path, **wrong)
    for wrong in {"optimizer": nn.ReLU()}, {"group": 3}, {"select": "a"}:
        with pytest.raises(TypeError, match=next(iter(wrong))):
            ckptfs.Saver(tmp_path, **wrong)
    with ckptfs.Saver(tmp_path) as saver:
        for name in "", "..", "a/b":
            with pytest.raises(ValueError, match="cannot name a step"):
                saver.save({}, name)
        with pytest.raises(TypeError, match="'w': meta"):
            saver.save({"w": torch.ones(3, device="meta")}, "a")
        with pytest.raises(TypeError, match="'f' cannot be pickled"):
            saver.save({"f": lambda: 0}, "a")
        reused = torch.zeros(3)
        with pytest.raises(TypeError, match="an iterator"):
            saver.save(((f"w{i}", reused.fill_(i)) for i in range(2)), "a")
        ckptfs.save({"w": reused}, source := tmp_path / "source.pack")
        with pytest.raises(TypeError, match=r"'in\.0' is lazy.*\.torch\(\)"):
            saver.save({"in": [ckptfs.open(source)["w"]]}, "a")
    assert steps(tmp_path) == ["source.pack"]
    with pytest.raises(ValueError, match="closed"):
        saver.save({}, "a")


def test_an_optimizer_does_not_keep_a_saver(tmp_path):
    job = make_job()
    ckptfs.Saver(tmp_path, optimizer=job["optim"])
    gc.collect()
    assert not job["optim"]._optimizer_step_pre_hooks


def test_a_mounted_bucket(tmp_path, bucket):
    with ckptfs.Saver(bucket(tmp_path) / "run", keep=1) as saver:
        for step in 1, 2:
            saver.save({"w": torch.full([99_999], step)}, f"step{step}")
    assert steps(tmp_path / "run") == ["step2"] and ckptfs.load(saver.latest())["w"].eq(2).all()


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["killed", "shared", "failing"])
def test_on_several_ranks(tmp_path, scenario):
    python(ROOT / "tests/python/saver_job.py", scenario, tmp_path)
    if scenario == "shared":
        run("export", tmp_path / "run/buffers", tmp_path / "model")
        assert not ckptfs.load(tmp_path / "model")["running_mean"].any()


def test_a_program_may_end_right_after_its_first_save(tmp_path):
    save = "import ckptfs; ckptfs.Saver('.', keep=1).save({{'step': {0}}}, '{0}')"
    for step in "12":
        python("-c", save.format(step), cwd=tmp_path)
    assert steps(tmp_path) == ["2"] and ckptfs.load(tmp_path / "2") == {"step": 2}


FULL_DISK = """
import ckptfs, numpy, os, sys
run, armed = sys.argv[1:]
saver = ckptfs.Saver(run, keep=1, staging="6M")
state = {"w": numpy.random.rand(2 << 20).astype("f4")}
saver.save(state, "1")
saver.wait()
open(armed, "w").close()
for name in "21":
    saver.save(state | {"new": state["w"]}, name)
    try:
        saver.save(state, "never")
    except OSError as error:
        print(error.errno, *os.listdir(run), len(os.listdir(run + "/1")), *ckptfs.open(run + "/1"))
os.remove(armed)
sys.stdout.flush()  # or the child would print it again
saver.save(state, "3")
if not os.fork():
    sys.exit()
os.wait()
"""


def test_a_full_disk_loses_no_step_and_an_exit_waits(tmp_path):
    armed = tmp_path / "armed"
    env = faulty(call="write", at=2, onward=1, errno=errno.ENOSPC, armed=armed, path="/run/")
    said = python("-c", FULL_DISK, tmp_path / "run", armed, env=env)
    assert said.splitlines() == [f"{errno.ENOSPC} 1 3 w"] * 2
    assert steps(tmp_path / "run") == ["3"]
    run("verify", tmp_path / "run/3")


LOST_STEP = """
import atexit, contextlib, multiprocessing, os, sys
import ckptfs

def job():
    saver = ckptfs.Saver("run")
    saver.save({"step": 1}, "1")
    print("trained")
    exec(sys.argv[1])

if __name__ == "__main__" and sys.argv[2]:
    child = multiprocessing.get_context(sys.argv[2]).Process(target=job)
    child.start()
    child.join()
    sys.exit(child.exitcode)
elif __name__ == "__main__":
    job()
"""
HANDLED = "with contextlib.suppress(OSError): saver.wait()"
FORKS = """
saver._pending.ended.wait()
if not os.fork():
    sys.exit()
sys.exit(4 + os.wait()[1])
"""


@pytest.mark.parametrize(
    ("ending", "start", "status"),
    [
        ("", "", 1),
        ("sys.exit(0)", "", 1),
        ("atexit.register(saver.close)", "", 1),
        ("sys.exit(3)", "", 3),
        (FORKS, "", 4),
        (HANDLED, "", 0),
        *(("", it, 1) for it in ("spawn", "fork", "forkserver")),
        (HANDLED, "fork", 0),
    ],
)
def test_a_job_that_never_hears_of_its_lost_step_fails(tmp_path, ending, start, status):
    (tmp_path / "job.py").write_text(LOST_STEP)
    env = faulty(call="write", at=1, onward=1, errno=errno.ENOSPC, path="/run/")
    command = [sys.executable, "job.py", ending, start]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "saving step '1' failed" in done.stderr and "trained" in done.stdout
    assert (done.returncode, steps(tmp_path / "run")) == (status, []), done.stderr


@pytest.mark.parametrize("skip", [0, 1])
def test_the_summary_of_a_gpus_tensor_tells_order_and_signs(skip):
    from ckptfs._shares import summary_of

    order = torch.arange(2 * 8192 + 3)
    swapped, flipped = order.clone(), order.clone()
    swapped[[5, 6]] = order[[6, 5]]
    flipped[[5, 6]] ^= -(2**63)
    tensors = [it.view(torch.uint8)[skip:] for it in (order, order.clone(), swapped, flipped)]
    summaries = [bytes(summary_of(it).tolist()) for it in tensors]
    assert summaries[0] == summaries[1]
    assert len(set(summaries)) == 3
