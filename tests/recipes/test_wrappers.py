"""Hugging Face models that a trainer saved under a prefix."""

import pytest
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


def by_ddp(model, path):
    import torch

    torch.save(torch.nn.DataParallel(model).state_dict(), path)


def by_accelerate(model, path):
    import torch
    import torch.distributed.checkpoint as dcp

    state = {"model": model.state_dict(), "optimizer": {"moment": torch.ones(2)}}
    dcp.save(state, checkpoint_id=path, no_dist=True)


@pytest.mark.parametrize("save", [by_lightning, by_ddp, by_accelerate])
def test_the_prefix_comes_off(tmp_path, model, save):
    import torch

    model.config.save_pretrained(tmp_path)
    save(model, tmp_path / "saved")
    run("export", tmp_path / "saved", tmp_path / "out")
    loaded, info = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    tokens = torch.arange(8)[None]
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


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
