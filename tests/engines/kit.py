"""What the checks of both engines share."""

import json
import subprocess
import sys
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def python(*args):
    """Runs Python in this folder, requires success, and returns what it printed."""
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


def answers(*args):
    """Those lines of a job's output that are meant for the test."""
    lines = python(*args).splitlines()
    return [json.loads(line[7:]) for line in lines if line.startswith("answer ")]


def case(model, ours=None, **arguments):
    """The default loader gets the model's folder, and ckptfs gets that or `ours`."""
    return {"source": model, "theirs": {}, "ours": {"source": ours or model}, **arguments}


def step(name, **arguments):
    """A trainer's step as it lies, which has no config."""
    extra = {"model_loader_extra_config": {"assets": f"{name}-assets"}}
    return case(name, **arguments) | {"ours": {"source": f"{name}-step", **extra}}


def delta(**arguments):
    """ckptfs starts from a pack, and reloads from a delta on it."""
    ours = {"source": "llama.pack", "reload": "delta.pack"}
    return case("llama", reload="llama-stepped", **arguments) | {"ours": ours}


def assert_updated_in_place(ranks, zoo):
    assert_same(ranks, ["loaded", "processed", "reloaded"])
    for ours in (rank["ours"] for rank in ranks):
        assert ours["reloaded"] != ours["processed"]
        assert 0 < ours["reread"] < (zoo / "llama.pack").stat().st_size / 10


def compare(job, plan, zoo):
    """Runs the plan, in which a string that names something in the zoo stands for its path."""

    def placed(value):
        if isinstance(value, dict):
            return {key: placed(item) for key, item in value.items()}
        return str(zoo / value) if isinstance(value, str) and (zoo / value).exists() else value

    (zoo / "plan.json").write_text(json.dumps([[count, placed(cases)] for count, cases in plan]))
    python(job, zoo / "plan.json", zoo / "results.json")
    return json.loads((zoo / "results.json").read_text())


def assert_same(ranks, stages):
    """Every rank must get through these stages, and hold the default loader's bits after each."""
    for rank in ranks:
        assert "error" not in rank, rank["error"]
        theirs, ours = rank["theirs"], rank["ours"]
        assert "bytes" in ours and "bytes" not in theirs  # each went through the loader meant
        assert ours.get("unprocessed") == theirs.get("unprocessed")
        for stage in stages:
            assert stage in theirs, theirs.get("unprocessed")
            assert theirs[stage] and ours[stage] == theirs[stage]


def share(rank, folder):
    """The parts of the model's bytes that the rank loaded, and that it loaded the slow way."""
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return rank["ours"]["bytes"] / size, rank["ours"]["eager"] / size
