"""Each engine needs an environment of its own, so only `scripts/test vllm sglang` runs these."""

import os
import tomllib
from pathlib import Path

import pytest
from engines import kit, models
from support import BUILD, ROOT, run

QUIET = ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY")


@pytest.fixture(scope="session", autouse=True)
def installed(tmp_path_factory):
    """Shows the built package to the jobs as pip would, with pyproject.toml's entry points."""
    site = tmp_path_factory.mktemp("site")
    (info := site / "ckptfs-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: ckptfs\nVersion: 0\n")
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [f"[{group}]\nckptfs = {points['ckptfs']}\n" for group, points in groups.items()]
    (info / "entry_points.txt").write_text("".join(lines))
    os.environ.update(dict.fromkeys(QUIET, "1"), AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1"))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", VLLM_LOGGING_LEVEL="WARNING")
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (BUILD / "python", site)))
    # The hub's cache stays where it is, and the stand-ins go elsewhere.
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("CKPTFS", None)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models.write(folder)
    for name in "llama", "llama-later", "llama-mistied", "llama+gptq", "qwen3-moe":
        run("pack", "--compress", folder / name, folder / f"{name}.pack")
    run("pack", folder / "llama-stepped", folder / "delta.pack", "--base", folder / "llama.pack")
    return folder


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """A real model as a hub id, a DCP folder and a pack."""
    from huggingface_hub import snapshot_download

    folder = tmp_path_factory.mktemp("smol")
    files = snapshot_download(kit.SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    models.as_dcp(Path(files), folder / "step")
    run("pack", "--compress", files, folder / "smol.pack")
    return [kit.SMOL, str(folder / "step"), str(folder / "smol.pack")]
