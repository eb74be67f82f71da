"""FSDP2 and Adam on real ranks, and the examples."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import ckptfs
import pytest
from python.helpers import python
from support import ROOT, corpus_case, run

pytestmark = [pytest.mark.torch, pytest.mark.slow]


def job(name, statuses, folder):
    command = [sys.executable, Path(__file__).with_name("distributed_job.py")]
    done = subprocess.run(
        [*command, name, str(len(statuses)), folder], capture_output=True, text=True, timeout=500
    )
    assert done.stdout.split() == list(map(str, statuses)), done.stderr


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    job("save", [0] * 4, folder)
    return folder


def test_the_writer_stores_what_pytorch_does_and_replicas_once(saved):
    run("diff", saved / "dcp", saved / "packs")
    assert sum(file.stat().st_size for file in (saved / "replica").iterdir()) < 1.2 * (1 << 20)


@pytest.mark.parametrize("ranks", [3, 4], ids=["3 ranks", "2x2 mesh"])
def test_resume_on_another_mesh(saved, ranks):
    job("resume", [0] * ranks, saved)


def test_async_save_in_processes(tmp_path):
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets/config.json").write_text("{}")
    job("save_in_processes", [0, 0], tmp_path)


def test_a_dying_rank_leaves_the_previous_checkpoint(saved, tmp_path):
    shutil.copytree(saved / "packs", tmp_path / "packs")
    job("die_while_saving", [3, -9], tmp_path)
    run("diff", saved / "dcp", tmp_path / "packs")
    assert ckptfs.open(tmp_path / "packs").value("step") == 3


def test_the_example_resumes_at_another_world_size(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def train(ranks):
        return python(ROOT / "examples/resume.py", tmp_path / "run", "--ranks", ranks).splitlines()

    first, second = train(1), train(2)
    assert second.pop(0) == "resumed at step 5"
    losses = [float(line.split()[-1]) for line in first + second]
    assert len(losses) == 10 and losses == sorted(losses, reverse=True)
    assert ckptfs.open(tmp_path / "run/step10").value("step") == 10


def test_the_example_fuses_a_ranks_weights():
    import torch
    from safetensors.torch import load_file

    path, _ = corpus_case("st_hf_sharded")
    stored = {k: v for file in path.glob("*.safetensors") for k, v in load_file(file).items()}
    got = runpy.run_path(ROOT / "examples/fused_load.py")["load_rank"](path, 1, 2, "cpu")

    def half(name, dim=0):
        return stored[f"model.layers.1.{name}_proj.weight"].chunk(2, dim)[1]

    for name, want in {
        "self_attn.qkv_proj": torch.cat([half(f"self_attn.{part}") for part in "qkv"]),
        "mlp.gate_up_proj": torch.cat([half("mlp.gate"), half("mlp.up")]),
        "mlp.down_proj": half("mlp.down", 1),
    }.items():
        assert torch.equal(got[f"model.layers.1.{name}.weight"], want.bfloat16())
