"""A Hugging Face model, and a 4-rank training checkpoint of it, read the same as in PyTorch.

The model is a small Llama, unless CKPTFS_TEST_MODEL names the folder of a published one.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import run

pytestmark = [pytest.mark.torch, pytest.mark.slow]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    if given := os.environ.get("CKPTFS_TEST_MODEL"):
        return Path(given)

    import tokenizers
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("model")
    config = transformers.LlamaConfig(
        vocab_size=1001,
        hidden_size=64,
        intermediate_size=150,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    words = {"?": 0, "capital": 500, "France": 1000}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def trained(published, tmp_path_factory):
    """The checkpoint's folder, and its entries as PyTorch reads them."""
    import torch
    import torch.distributed.checkpoint as dcp

    folder = tmp_path_factory.mktemp("run") / "step1"
    script = Path(__file__).with_name("train.py")
    subprocess.run([sys.executable, script, published, folder], check=True)
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in entries.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    yield folder, state
    shutil.rmtree(folder)


def assert_shows(point, state):
    import torch

    listed = json.loads((point / "manifest.json").read_text())["tensors"]
    assert {name: t["shape"] for name, t in listed.items()} == {
        name: list(tensor.shape) for name, tensor in state.items()
    }
    for name, tensor in state.items():
        wanted = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        same = (point / "tensors" / name).read_bytes() == wanted
        assert same, name
    return listed


def test_published_model_reads_as_in_pytorch(published, mount):
    from safetensors.torch import load_file

    assert_shows(mount(published), load_file(published / "model.safetensors"))


def test_training_checkpoint_reads_as_in_pytorch(trained, mount):
    folder, state = trained
    point = mount(folder)
    listed = assert_shows(point, state)
    assert len(listed["optim.state.model.embed_tokens.weight.exp_avg"]["chunks"]) == 4
    assert (point / "values" / "step").read_text() == "1\n"


def test_from_pretrained_on_the_view(published, trained, mount, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder, state = trained
    options = ["select=model.*", "strip=model.", f"assets={published}"]
    view = mount(folder, *options) / "safetensors"
    run("export", folder, tmp_path / "out", *(f"--{option}" for option in options))
    tokens = AutoTokenizer.from_pretrained(view)("The capital of France is", return_tensors="pt")
    reference = AutoModelForCausalLM.from_pretrained(published)
    untrained = reference(**tokens).logits
    reference.load_state_dict(
        {name[len("model.") :]: t for name, t in state.items() if name.startswith("model.")}
    )
    wanted = reference(**tokens).logits
    assert not torch.equal(wanted, untrained)

    def check(path):
        model, report = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
        assert not any(report.values()), report
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert torch.equal(model(**tokens).logits, wanted)

    check(view)
    check(tmp_path / "out")
    shutil.rmtree(tmp_path / "out")
