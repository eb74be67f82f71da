"""Hugging Face models that a trainer saved under a prefix."""

import json
from pathlib import Path

import pytest
import safetensors.numpy
from support import refusal, run

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def model():
    import transformers

    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 9, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def by_lightning(model, path, **others):
    import lightning

    module = lightning.LightningModule()
    for name, child in {"backbone": model, **others}.items():
        module.add_module(name, child)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(path)


def by_own_loop(model, path):
    import torch

    torch.save({"state_dict": model.state_dict(), "epoch": 3}, path)


def by_ddp(model, path):
    import torch

    torch.save(torch.nn.DataParallel(model).state_dict(), path)


def by_accelerate(model, path):
    import torch
    import torch.distributed.checkpoint as dcp

    state = {"model": model.state_dict(), "optimizer": {"moment": torch.ones(2)}}
    dcp.save(state, checkpoint_id=path, no_dist=True)


@pytest.mark.parametrize("save", [by_lightning, by_own_loop, by_ddp, by_accelerate])
def test_the_prefix_comes_off(tmp_path, model, save):
    import torch

    model.config.save_pretrained(tmp_path)
    save(model, tmp_path / "saved")
    run("export", tmp_path / "saved", tmp_path / "out")
    loaded, info = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    tokens = torch.arange(8)[None]
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def test_lightning_is_known_without_a_config(tmp_path, model):
    by_lightning(model, tmp_path / "saved")
    run("export", tmp_path / "saved", tmp_path / "out")
    found = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    assert found.keys() == {f"backbone.{name}" for name in model.state_dict()}


def test_names_that_only_begin_alike_are_kept(tmp_path, model):
    import torch
    from safetensors.torch import load_file

    model.config.save_pretrained(tmp_path)
    for number, names in enumerate([{"model.a", "model.b"}, {"module.a", "head.b"}]):
        torch.save(dict.fromkeys(names, torch.ones(1)), tmp_path / "saved")
        run("export", tmp_path / "saved", tmp_path / str(number))
        assert load_file(tmp_path / f"{number}/model.safetensors").keys() == names


def test_a_module_of_two_models_is_refused(tmp_path, model):
    model.config.save_pretrained(tmp_path)
    by_lightning(model, tmp_path / "saved", teacher=model)
    assert "'teacher." in refusal("export", tmp_path / "saved", tmp_path / "out")
    prefix = "state_dict.teacher."
    run("export", tmp_path / "saved", tmp_path / "out", "--select", prefix + "*", "--strip", prefix)


@pytest.mark.parametrize(
    ("changes", "lost", "cause"),
    [
        ({}, None, None),
        ({"architectures": ["LlamaForSequenceClassification"]}, "lm_head.weight", None),
        ({"architectures": ["LlamaForCausalLM"]}, "lm_head.weight", "makes 'lm_head.weight'"),
        ({}, "model.norm.weight", "nothing in it makes 'model.norm.weight'"),
        ({"tie_word_embeddings": True}, "lm_head.weight", None),
        ({"tie_word_embeddings": True}, None, "but config.json has tie_word_embeddings"),
        ({"vocab_size": 31}, None, "[30, 16], but config.json makes it [31, 16]"),
        ({"num_hidden_layers": 3}, None, "nothing in it makes 'model.layers.2."),
        ({"num_hidden_layers": 1}, None, "'model.layers.1.input_layernorm.weight' is left over"),
    ],
)
def test_what_is_under_a_prefix_must_be_the_configs_model(tmp_path, changes, lost, cause):
    case = Path(__file__).parent / "fixtures/titan02-llama"
    config = json.loads((case / "assets/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    weights = safetensors.numpy.load_file(case / "expected.safetensors")
    wrapped = {f"module._orig_mod.{name}": it for name, it in weights.items() if name != lost}
    safetensors.numpy.save_file(wrapped, tmp_path / "saved")
    if cause:
        assert cause in refusal("export", tmp_path / "saved", tmp_path / "out")
    run("export", tmp_path / "saved", tmp_path / "out", f"--recipe={'ddp' if cause else 'auto'}")
