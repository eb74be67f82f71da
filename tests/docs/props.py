"""What the pages take for granted: a model, a training run, a model on the hub. All are tiny."""

import os
import shutil
import warnings
from pathlib import Path

import tokenizers
import torch
import torch.distributed.checkpoint as dcp
import transformers
from docs.runner import DEVICE
from python.hf_models import tiny
from torch.distributed.checkpoint.state_dict import get_state_dict


def model(seed=0, kind="llama"):
    """In BF16, on the GPU if the tests use a real one."""
    return tiny(kind, seed).to(DEVICE)


def save_pretrained(folder, seed=0, kind="llama"):
    """Saves a model with a tokenizer, and returns the model."""
    saved = model(seed, kind)
    saved.save_pretrained(folder)
    words = {"?": 0, "capital": 50, "France": 95}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return saved


def train(model, optimizer):
    tokens = torch.arange(3, 11, device=model.device)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def save_run(folder, steps=(1, 2), seed=0):
    """Trains model(seed), and saves `model`, `optim` and `step` with DCP in FOLDER/stepN after
    each step. Returns the model as the last step has it."""
    trained = model(seed)
    optimizer = torch.optim.AdamW(trained.parameters())
    for step in steps:
        train(trained, optimizer)
        weights, moments = get_state_dict(trained, optimizer)
        state = {"model": weights, "optim": moments, "step": step}
        with warnings.catch_warnings(action="ignore"):  # that there is no process group
            dcp.save(state, checkpoint_id=Path(folder, f"step{step}"), no_dist=True)
    return trained


def publish(folder, name):
    """Moves a model's folder into the page's cache of the hub, as ORG/NAME."""
    commit = "a" * 40
    entry = Path(os.environ["HF_HOME"], "hub", "models--" + name.replace("/", "--"))
    (entry / "refs").mkdir(parents=True)
    (entry / "refs/main").write_text(commit)
    (entry / "snapshots").mkdir()
    return Path(shutil.move(folder, entry / "snapshots" / commit))
