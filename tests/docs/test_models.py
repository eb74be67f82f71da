"""The reference pages about frameworks' models."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from python.helpers import assert_same
from python.hf_models import assert_same_model, assert_same_weights, tiny_pipeline
from recipes.test_recipes import assert_gives_the_trainers_logits
from safetensors.torch import load_file
from support import ROOT, run
from transformers import AutoModelForCausalLM

from docs import props

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.page("docs/transformers.md")
def test_transformers(page):
    from diffusers import DiffusionPipeline

    tiny_pipeline().to(torch.float16).save_pretrained("sdxl", variant="fp16")
    absent = dict.fromkeys(["tokenizer", "safety_checker", "feature_extractor"])
    page.replace('"sdxl/",', f'"sdxl/", **{absent},')
    page.run("DiffusionPipeline")
    pipe = page.names["pipe"]
    theirs = DiffusionPipeline.from_pretrained("sdxl", variant="fp16", **absent).to(pipe.device)
    for part in "unet", "vae", "text_encoder":
        assert_same_weights(getattr(pipe, part), getattr(theirs, part))

    base, trained = props.save_pretrained("base"), props.model(seed=1).cpu()
    dcp.save({"app": trained.state_dict()}, checkpoint_id="run/step900", no_dist=True)
    run("pack", "base", "model.pack")
    page.run("AutoTokenizer")
    assert_same_model(page.names["trained"], trained)
    assert_same_model(page.names["model"], base)
    assert page.names["tokenizer"]("France").input_ids == [95]

    later = props.save_pretrained("checkpoint-500", seed=2)
    page.run("load_into")
    assert_same_model(page.names["model"], later)


@pytest.mark.page("docs/deferred.md")
def test_deferred(page):
    page.run("Recorder")
    stored = load_file("mlp.safetensors")
    wanted = torch.cat([stored["gate"][128:], stored["up"][128:]]).bfloat16()
    assert_same(page.names["fused"], wanted)
    assert page.names["recorder"].eager_bytes == 0


@pytest.mark.page("docs/trainers.md")
def test_trainers(page):
    titan, megatron = "titan05-llama", "megatron015-qwen3-moe"
    zero = "tests/deepspeed/fixtures/trainer-z3-w2"
    for case, step, assets in (
        (titan, "outputs/checkpoint/step-500", "assets/hf/Llama-3.1-8B"),
        (titan, "step-500", "Llama-3.1-8B"),
        (megatron, "ckpt/iter_0001000", "Qwen3-30B-A3B"),
    ):
        page.copy(f"tests/recipes/fixtures/{case}/step-1", step)
        page.copy(f"tests/recipes/fixtures/{case}/assets", assets)
    page.copy(f"{zero}/run/checkpoint-2", "checkpoint-500")

    page.run("from-titan")
    for folder, case in ("from-titan", titan), ("from-megatron", megatron):
        assert_gives_the_trainers_logits(AutoModelForCausalLM.from_pretrained(folder), case)
    masters = load_file(ROOT / zero / "expected.safetensors")
    wanted = {name: it.bfloat16() for name, it in masters.items()}
    assert_same(load_file("from-trainer/model.safetensors"), wanted)

    converted = f"tests/recipes/fixtures/{titan}/expected.safetensors"
    page.copy(converted, "Llama-3.1-8B/model.safetensors")
    page.run("--recipe auto")
    run("diff", "model.pack", "Llama-3.1-8B")
    assert {it.name for it in Path("mnt/tensors").iterdir()} == load_file(ROOT / converted).keys()

    wanted = props.model().cpu().model.state_dict(prefix="model.")
    own = {
        re.sub(r"^model\.", "", name).replace("layers", "blocks"): it for name, it in wanted.items()
    }
    dcp.save({"net": own, "ema": torch.ones(3)}, checkpoint_id="step", no_dist=True)
    page.run("--rename")
    assert_same(load_file("out/model.safetensors"), wanted)
