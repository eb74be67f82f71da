"""The README and the task pages."""

import errno
import os
import re
import shutil
from pathlib import Path

import ckptfs
import pytest
import torch
import torch.distributed.checkpoint as dcp
from python.helpers import assert_same
from python.hf_models import assert_same_model
from safetensors.torch import load_file
from support import ROOT
from transformers import AutoModelForCausalLM, AutoTokenizer

from docs import pages, props

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:torch.distributed is")]


@pytest.mark.page("README.md")
def test_readme(page):
    page.omit("scripts/demo", because="it installs the system's packages")
    page.omit("scripts/test", because="it runs this test")
    page.copy("tests/corpus/dcp_fsdp2_tp/ckpt", "tests/corpus/dcp_fsdp2_tp/ckpt")


def test_each_users_line_in_the_readme_is_one_that_its_page_runs():
    rows = re.findall(r"^\| \[.*\]\((.*)\) \| `([^`]*)` \|", (ROOT / "README.md").read_text(), re.M)
    assert len(rows) == 3
    for name, line in rows:
        assert pages.snippet(name, line)


@pytest.mark.parametrize("name", ["serve", "train", "sync", "inspect"])
def test_the_messages_that_a_page_quotes_exist(name):
    files = [it for it in (ROOT / "src").rglob("*") if it.suffix in (".c", ".py")]
    source = re.sub(r'"\s+f?"', "", "".join(it.read_text() for it in files))
    failures = (ROOT / f"docs/{name}.md").read_text().partition("## When it fails")[2]
    quoted = re.findall(r'^\| [^|"]*"([^"]+)"', failures, re.M)
    assert quoted
    assert not [it for it in quoted if it not in source + os.strerror(errno.ENOSPC)]


@pytest.mark.page("docs/serve.md")
def test_serve(page):
    for engine in "vllm", "sglang":
        page.omit(f"{engine} serve ", because=f"check_{engine}.py takes it from the page")
    published = props.save_pretrained("published")
    props.publish("published", "Qwen/Qwen3-8B")

    page.run("ckptfs.from_pretrained")
    assert_same_model(page.names["model"], published)

    page.run("ckptfs pack")
    assert_same_model(ckptfs.from_pretrained(AutoModelForCausalLM, "model.pack"), published.cpu())
    assert ckptfs.from_pretrained(AutoTokenizer, "model.pack")("France").input_ids == [95]


def state_of(job):
    return {"model": job["model"].state_dict(), "optim": job["optim"].state_dict()}


@pytest.mark.page("docs/train.md")
def test_train(page):
    page.copy("examples", "examples")
    program = page.take("saver.latest()")
    page.run_block(program)
    trained = page.names["job"]
    page.run("$ ls run")

    page.run_block(program)  # with new weights, and nothing left to train
    assert page.names["job"] is not trained
    assert_same(state_of(page.names["job"]), state_of(trained))

    page.run("optimizer=optimizer")
    assert ckptfs.load("run/step501")["step"] == 501

    page.run("best.pack")
    assert_same(ckptfs.load("best.pack")["model.weight"], trained["model"].weight)

    page.run("dcp.async_save")
    page.names["writer"].close()
    assert_same(ckptfs.load("other/step1")["model.weight"], page.names["model"].weight)

    page.run("--format dcp")
    exported = {"model": torch.nn.Linear(64, 64).state_dict()}
    dcp.load(exported, checkpoint_id="for-dcp", no_dist=True)
    assert_same(exported["model"], trained["model"].state_dict())

    page.run("average.py")
    ends = [ckptfs.load(f"run/step{step}")["model.weight"].double() for step in (400, 500)]
    assert_same(load_file("average.safetensors")["model.weight"], (sum(ends) / 2).float())


def test_a_savers_step_with_assets_can_be_served(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = props.save_pretrained(tmp_path / "base").cpu()
    optimizer = torch.optim.AdamW(model.parameters())
    props.train(model, optimizer)
    with ckptfs.Saver(tmp_path / "run", assets=tmp_path / "base") as saver:
        saver.save({"model": model, "optim": optimizer, "step": 1}, "step1")
    assert_same_model(ckptfs.from_pretrained(AutoModelForCausalLM, saver.latest()), model)


@pytest.mark.page("docs/sync.md")
def test_sync(page):
    page.elsewhere("collective_rpc", "tests/engines/check_vllm.py")
    page.elsewhere("update_weights_from_disk", "tests/engines/check_sglang.py")
    page.replace("/data/", "")

    page.run("ckptfs.Saver")
    served = page.names["served"]
    page.run("since=done")
    assert_same(page.names["replica"].state_dict(), served)
    page.run("$ ckptfs ls", vary=r"[\d.]+( kB| MB|%)")

    page.run("latest.pack")
    assert_same(ckptfs.load("latest.pack"), served)
    page.run("step3.pack")
    assert_same(ckptfs.load("step3.pack"), ckptfs.load("run/step3"))

    page.run("whole.pack")
    page.run("ckptfs verify")
    shutil.rmtree("run/step0")
    assert_same(ckptfs.load("whole.pack"), served)
    with pytest.raises(OSError, match="its base is missing"):
        ckptfs.load("run/step5")


@pytest.mark.page("docs/inspect.md")
def test_inspect(page):
    rounded = r"-?\d+\.\d{3,}"  # the last digits depend on the processor
    page.replace("/data/", "")

    page.run("dcp.save")
    weight = page.names["model"].weight
    page.run("ckptfs stats run", status={"stats": 1})
    page.run("$ ckptfs ls run")
    page.run("$ ckptfs stats run\n", status={"stats": 1}, vary=rounded)
    page.run("$ ckptfs stats run/step3", vary=rounded)
    page.run("$ ckptfs diff", status={"diff": 1}, vary=rounded)

    printed = page.run("ckptfs mount", vary=rounded)
    numbers = re.search(r"(\S+) +nan +(\S+)", printed).groups()
    assert_same(torch.tensor([*map(float, numbers)]), weight[40, [6, 8]])
    page.shell(page.take("ckptfs cat").text.strip() + " >slice")
    assert Path("slice").read_bytes() == weight[40, 6:9].detach().numpy().tobytes()

    page.run("ckptfs export")
    saved = {"model": torch.nn.Linear(64, 64).state_dict()}
    dcp.load(saved, checkpoint_id="run/step2", no_dist=True)
    cast = {name: it.bfloat16() for name, it in saved["model"].items()}
    assert_same(load_file("out/model.safetensors"), cast)

    page.run("ckptfs verify", status={"verify": 1})
