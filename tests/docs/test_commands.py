"""The reference pages about the command."""

import re
from pathlib import Path

import ckptfs
import pytest
import torch
import torch.distributed.checkpoint as dcp
from formats.craft import manifest
from python.helpers import assert_same, raw
from python.hf_models import assert_same_model
from safetensors.torch import load_file, save_file
from support import ROOT, run
from transformers import AutoModelForCausalLM

from docs import props

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:torch.distributed is")]


@pytest.mark.page("docs/commands.md")
def test_commands(page):
    props.save_pretrained("base-model")
    props.save_run("run")
    first = props.save_run("again", steps=[1]).cpu()

    assert page.run("ckptfs ls run").endswith("\n1\n")
    assert Path("part.bin").read_bytes() == raw(first.lm_head.weight.chunk(4, dim=1)[1])

    page.run("--assets base-model")
    assert_same_model(AutoModelForCausalLM.from_pretrained("out"), first)

    page.run("ckptfs diff", status={"run/step2": 1})
    page.run("--format dcp")
    state = {"model": props.model(seed=1).state_dict(), "step": 0}
    dcp.load(state, checkpoint_id="for-dcp", no_dist=True)
    assert_same(state, {"model": first.state_dict(), "step": 1})


@pytest.mark.page("docs/formats.md")
def test_formats(page):
    props.save_run("run", steps=[3])
    Path("run/step3/.metadata").unlink()
    page.run("run/step3", status={"ls": 2})

    nodes = torch.rand(3, 4)
    torch.save({"nodes": nodes, "edges": torch.eye(3).to_sparse()}, "graph.pt")
    page.run("graph.pt", status={"ls": 2})
    assert_same(load_file("out/model.safetensors"), {"nodes": nodes})


def test_the_refusals_that_formats_md_quotes_exist():
    source = re.sub(r'"\s+"', "", "".join(it.read_text() for it in (ROOT / "src").rglob("*.c")))
    refusals = (ROOT / "docs/formats.md").read_text().partition("## What is refused")[2]
    quoted = re.findall(r"^\| `([^`]+)` \|", refusals.partition("\n## ")[0], re.M)
    assert len(quoted) > 15
    assert not [it for it in quoted if it not in source]


SAVING = """
#include <ckptfs/ckptfs.h>
#include <err.h>

static float weights[4] = { 1, 2, 3, 4 };

static void train(void)
{
    weights[0] = 0;
}

int main(void)
{
    struct ckptfs_source source = {
        "w", 1, CKPTFS_F32, 1, (int64_t[]){ 4 }, .data = weights, .memory = CKPTFS_MEMORY_HOST,
    };
    struct ckptfs_staging *staging;
    struct ckptfs_writer *writer;
    struct ckptfs_error error;

    if (ckptfs_staging_new(64 << 20, NULL, &staging, &error) ||
        ckptfs_writer_new("saved.pack", 0, NULL, &writer, &error) ||
        ckptfs_writer_add_tensor(writer, &source, &error))
        errx(1, "%s", error.message);
    BLOCK
}
"""


@pytest.mark.page("docs/pack.md")
def test_pack(page):
    trained = props.save_run("run", steps=[1])
    page.run("step1.pack")
    run("diff", "run/step1", "step1.pack")
    assert_same(ckptfs.load("model.pack"), trained.state_dict())

    props.save_pretrained("Llama-3-8B")
    page.run("tp4.pack")
    run("diff", "Llama-3-8B", "tp4.pack")
    for name, tensor in manifest("tp4.pack")["tensors"].items():
        sizes = list(tensor["shape"])
        if "proj" in name or "embed" in name:
            sizes["o_proj" in name or "down_proj" in name] //= 4
        assert all(chunk["sizes"] == sizes for chunk in tensor["chunks"])

    page.run("ckptfs_writer_start", within=SAVING)
    assert ckptfs.load("saved.pack")["w"].tolist() == [1, 2, 3, 4]

    page.copy(page.folder / "run/step1", "ckpt/step900")
    page.copy(page.folder / "Llama-3-8B/model.safetensors", "ckpt/hf/model.safetensors")
    Path("ckpt/train.log").write_text("loss 1.5\n")
    ckptfs.save({"lm_head.weight": torch.ones(1024, 256)}, "ckpt/model.pack")
    with open("ckpt/model.pack", "r+b") as pack:
        pack.seek(800_000)
        pack.write(b"x")
    page.replace("/ckpt", page.folder / "ckpt")
    page.run("ckptfs verify", status={"verify": 1})


@pytest.mark.page("docs/tuning.md")
def test_tuning(page, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_DEVICES", "2")
    props.save_run("run", steps=[1])
    save_file({"w": torch.rand(1 << 20)}, "model.safetensors")
    for disk in "nvme", "nvme0", "nvme1":
        Path("mnt", disk).mkdir(parents=True)
    page.replace("/mnt/", "mnt/")
    page.replace("ckptfs bench", "ckptfs bench --size 4M")
    page.replace("--tune", "--tune --budget 1")

    assert "threads=" in page.run("--tune")
    assert page.run("every combination").count("128K") >= 2
    assert "cufile" in page.run("direct,gds")
