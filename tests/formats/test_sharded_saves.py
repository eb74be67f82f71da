"""Sharded safetensors that their writer left half done, beside folders that only look like it."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from formats.craft import contents, index, postdate, safetensors, write
from support import refusal

INDEX, FIRST, LAST = "model.safetensors.index.json", "model-1.safetensors", "model-2.safetensors"
FILES = {
    "config.json": b"{}",
    FIRST: safetensors({"a": b"1"}),
    LAST: safetensors({"b": b"2"}),
    INDEX: index({"a": FIRST, "b": LAST}),
}
WHOLE = {"a": b"1", "b": b"2"}


def by_safetensors(folder):
    from safetensors.numpy import load_file

    shards = map(load_file, folder.glob("*.safetensors"))
    return {name: array.tobytes() for shard in shards for name, array in shard.items()}


@pytest.mark.torch
def test_save_pretrained_that_dies_between_two_shards(tmp_path, monkeypatch):
    import transformers
    from transformers import modeling_utils

    def save():
        config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9, n_positions=9)
        transformers.GPT2Model(config).save_pretrained(tmp_path, max_shard_size="2KB")

    def die_at_the_second(tensors, file, save_file=modeling_utils.safe_save_file, **options):
        if "-00002-of-" in file:
            raise KeyboardInterrupt
        save_file(tensors, file, **options)

    save()
    save()
    assert contents(tmp_path) == by_safetensors(tmp_path)
    time.sleep(0.02)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(modeling_utils, "safe_save_file", die_at_the_second)
        save()
    assert f"written after {INDEX}: a save is overwriting" in refusal("ls", tmp_path)
    save()
    assert contents(tmp_path) == by_safetensors(tmp_path)


@pytest.mark.parametrize("order", list(itertools.permutations(FILES)))
def test_a_copy_in_any_order_opens_with_any_one_shard_resumed(tmp_path, order):
    for file in order:
        write(tmp_path, {file: FILES[file]})
        time.sleep(0.005)
    assert contents(tmp_path) == WHOLE
    postdate(tmp_path / next(file for file in order if file in (FIRST, LAST)), 3600)
    assert contents(tmp_path) == WHOLE


@pytest.mark.parametrize("order", list(itertools.permutations(FILES))[::5])
def test_a_copy_over_an_older_one_opens(tmp_path, order):
    write(tmp_path, FILES)
    for file in order:
        time.sleep(0.02)
        write(tmp_path, {file: FILES[file]})
    assert contents(tmp_path) == WHOLE


def test_an_edited_config_opens(tmp_path):
    postdate(write(tmp_path, FILES) / FIRST, 60)
    postdate(tmp_path / "config.json", 3600)
    assert contents(tmp_path) == WHOLE


def test_a_hub_cache_opens_and_touch_is_the_way_out(tmp_path):
    blobs, snapshot = write(tmp_path / "blobs", FILES), tmp_path / "snapshot"
    time.sleep(0.02)
    (blobs / FIRST).unlink()
    write(blobs, {file: FILES[file] for file in ("config.json", FIRST)})
    shutil.copytree(blobs, snapshot, copy_function=os.symlink)
    assert contents(snapshot) == WHOLE
    assert f"touch {blobs / INDEX}" in refusal("ls", blobs)
    postdate(blobs / INDEX, 180)
    assert contents(blobs) == WHOLE


@pytest.mark.torch
@pytest.mark.slow
def test_the_last_rank_loses_one_of_its_files(tmp_path):
    script = os.path.join(os.path.dirname(__file__), "fixtures", "write_hf_ranks.py")
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    want = {name: bytes(data) for name, data in json.loads(done.stdout).items()}
    assert len(list(tmp_path.glob("*.safetensors"))) < 4 * len(want)
    assert contents(tmp_path) == want
    (lost := tmp_path / "shard-00004-model-00002-of-00004.safetensors").unlink()
    assert f"{lost}: tensor 'columns': the file is missing" in refusal("ls", tmp_path)
    del want["columns"]
    assert contents(tmp_path, "--exclude=columns") == want
