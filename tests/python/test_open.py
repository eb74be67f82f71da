"""Opening a list of files, and a checkpoint's assets and metadata."""

import ckptfs
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import run


def shards(folder, *contents, metadata=None):
    paths = [folder / f"dir{i}/model-0000{i}-of-00009.safetensors" for i in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.parent.mkdir()
        save_file({name: np.array(row) for name, row in content.items()}, path, metadata)
    return paths


def rows(source, **options):
    return {name: lazy.numpy().tolist() for name, lazy in ckptfs.open(source, **options).items()}


def test_a_list_of_files_is_one_checkpoint(tmp_path):
    paths = shards(tmp_path, {"a": [1], "tied": [7, 8]}, {"b": [2], "tied": [7, 8]}, {"c": [3]})
    assert rows(paths[:2]) == {"a": [1], "b": [2], "tied": [7, 8]}
    assert rows(iter([paths[2], str(paths[2])])) == rows(paths[2:]) == {"c": [3]}


@pytest.mark.parametrize("other", [[7, 9], [7], [7.0, 8.0]])
def test_two_files_that_disagree_are_both_named(tmp_path, other):
    paths = shards(tmp_path, {"m.a": [1], "m.w": [7, 8]}, {"m.b": [2], "m.w": other})
    with pytest.raises(OSError, match=f"{paths[1]}: tensor 'm.w': {paths[0]} holds a different"):
        ckptfs.open(paths, strip="m.")
    assert rows(paths, exclude="m.w") == {"m.a": [1], "m.b": [2]}


def test_a_list_takes_only_files_of_one_format(tmp_path):
    (path,) = shards(tmp_path, {"a": [1]})
    run("pack", path, tmp_path / "a.pack")
    with pytest.raises(ValueError, match=r"a\.pack: a list must be all safetensors"):
        ckptfs.open([path, tmp_path / "a.pack"])
    with pytest.raises(OSError, match="not a regular file"):
        ckptfs.open([path, path.parent])
    with pytest.raises(ValueError, match="empty"):
        ckptfs.open([])


def test_assets_and_metadata_are_the_same_everywhere(tmp_path, mount):
    metadata, folder = {"format": "pt", "rank": "8"}, tmp_path / "model"
    assets = {"config.json": b'{"a": 1}', "merges.txt": b"", "tokenizer.model": b"\0\xff"}
    folder.mkdir()
    save_file({"w": np.ones(1)}, folder / "model.safetensors", metadata)
    for name, content in assets.items():
        (folder / name).write_bytes(content)
    run("pack", folder, tmp_path / "a.pack", "--compress")
    for source in folder, tmp_path / "a.pack", mount(folder):
        with ckptfs.open(source) as ckpt:
            assert (dict(ckpt.assets), ckpt.metadata) == (assets, metadata)
            assert ckpt.assets.get("absent") is None
    assert ckptfs.open(shards(tmp_path, {"a": [1]})).metadata == {"format": "pt"}
