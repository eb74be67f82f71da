"""Which files of a folder make up its checkpoint."""

import json
import os

import pytest
from formats.craft import (
    Chunk,
    contents,
    dcp,
    index,
    safetensors,
    tensor,
    torch_zip,
    write,
)
from support import run

A, B = {"a": b"1"}, {"b": b"22"}
WRONG = safetensors({"a": b"x", "b": b"xx"})
INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
SHARDS = {FIRST: safetensors(A), SECOND: safetensors(B)}
SHARDED = SHARDS | {INDEX: index({"a": FIRST, "b": SECOND})}
WHOLE = {"model.safetensors": safetensors(A | B)}
STRAYS = {
    "README.md": b"",
    "._model.safetensors": b"\0\5",
    "x.safetensors.tmp": WRONG,
    ".metadata/x": b"",
}


def torch_file(tensors):
    root = {key: tensor([len(tensors[key])], key=str(i)) for i, key in enumerate(tensors)}
    return torch_zip(root, *tensors.values())


SAME = {
    "index": SHARDED,
    "no index": SHARDS,
    "any names": {"x.safetensors": safetensors(A), "y.safetensors": safetensors(B)},
    "strays": WHOLE | STRAYS | {"empty.safetensors": b""},
    "strays and index": SHARDED | STRAYS,
    "consolidated beside": SHARDED | {"consolidated.safetensors": WRONG},
    "whole beside index": SHARDED | {"model.safetensors": WRONG},
    "leftover shard": SHARDED | {"model-00003-of-00003.safetensors": WRONG},
    "leftover shard beside whole": WHOLE | {FIRST: safetensors({"c": b"3"})},
    "leftover index": WHOLE | {INDEX: SHARDED[INDEX]},
    "name in two shards": SHARDED | {FIRST: safetensors({"b": b"xx"} | A)},
    "name not in index": SHARDED | {SECOND: safetensors(A | B), INDEX: index({"a": SECOND})},
    "upper case": {"MODEL.SAFETENSORS": safetensors(A | B)},
    "upper case shards": {file.upper(): data for file, data in SHARDED.items()},
    "index from Windows": {f"sub/{file}": data for file, data in SHARDS.items()}
    | {
        INDEX: b"\xef\xbb\xbf"
        + index({"a": f"sub\\{FIRST}", "b": f".\\sub\\{SECOND}"}).replace(b"\n", b"\r\n")
    },
    "variant beside": WHOLE | {"model.fp16.safetensors": WRONG},
    "variant's index beside": WHOLE
    | {"model.safetensors.index.fp16.json": index({"a": "h.safetensors"}), "h.safetensors": WRONG},
    "two indexes": SHARDED
    | {"model.safetensors.fp16.index.json": index({"a": "h.safetensors"}), "h.safetensors": WRONG},
    "only a variant": SHARDS | {"model.safetensors.index.fp16.json": SHARDED[INDEX]},
    "both formats": WHOLE | {"pytorch_model.bin": torch_file({"a": b"x"})},
    "torch": {"pytorch_model.bin": torch_file(A | B), "optimizer.pt": torch_file({"c": b"3"})},
    "torch index": {
        "p1.bin": torch_file(A | {"b": b"xx"}),
        "p2.bin": torch_file(B),
        "pytorch_model.bin.index.json": index({"a": "p1.bin", "b": "p2.bin"}),
    },
}


@pytest.mark.parametrize("case", SAME)
def test_one_model(tmp_path, case):
    assert contents(write(tmp_path, SAME[case])) == A | B


@pytest.mark.parametrize("case", ["index", "upper case shards", "torch index", "two indexes"])
def test_a_path_to_an_index(tmp_path, case):
    *_, file = (file for file in SAME[case] if file.lower().endswith(".json"))
    expected = {"a": b"x", "b": b"xx"} if case == "two indexes" else A | B
    assert contents(write(tmp_path, SAME[case]) / file) == expected
    run("verify", tmp_path / file)


def test_a_path_to_dcp_metadata(tmp_path):
    write(tmp_path, dcp(2, Chunk(0, 2)))
    assert run("cat", ".metadata", "w", cwd=tmp_path).stdout == b"\0\1"


def test_a_file_is_known_by_its_content(tmp_path):
    write(tmp_path, {"a.pt": safetensors(A), "b.safetensors": torch_file(B), "c": safetensors(A)})
    assert [contents(tmp_path / file) for file in ["a.pt", "b.safetensors", "c"]] == [A, B, A]


def test_dcp_comes_first(tmp_path):
    write(tmp_path, WHOLE | {"__9_0.distcp": b"surplus"} | dcp(2, Chunk(0, 2)))
    assert contents(tmp_path) == {"w": b"\0\1"}


def checkpoints(tree):
    return [
        os.path.relpath(tree / c["path"], tree)
        for c in json.loads(run("ls", "--json", tree).stdout)["checkpoints"]
    ]


def test_a_run_in_step_order(tmp_path):
    for step in (10, 9):
        write(tmp_path / f"step{step}", SHARDED | {"optimizer.pt": torch_file(A), "log.txt": b"x"})
    write(tmp_path, {"e10.safetensors": WRONG, "e2.safetensors": WRONG, "data.bin": b"tokens"})
    (tmp_path / "latest").symlink_to("step10")
    (tmp_path / "step9" / "up").symlink_to("..")
    (tmp_path / "dangling").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.pt")
    steps = ["step9", "step9/optimizer.pt", "step10", "step10/optimizer.pt"]
    assert checkpoints(tmp_path) == ["e2.safetensors", "e10.safetensors", *steps]


def test_a_diffusers_pipeline(tmp_path):
    files = {"model_index.json": b"{}", "scheduler/scheduler_config.json": b"{}"}
    for part, tensors in {"unet": A, "vae": {"a": b"2"}}.items():
        files[f"{part}/diffusion_pytorch_model.safetensors"] = safetensors(tensors)
    write(tmp_path, files | {"unet/diffusion_pytorch_model.fp16.safetensors": WRONG})
    assert checkpoints(tmp_path) == ["unet", "unet/diffusion_pytorch_model.fp16.safetensors", "vae"]
    assert (contents(tmp_path / "unet"), contents(tmp_path / "vae")) == (A, {"a": b"2"})


def exported_assets(source, out, *options, **popen):
    run("export", source, out, *options, **popen)
    return {f.name: f.read_bytes() for f in out.iterdir() if ".safetensors" not in f.name}


def test_a_hub_cache(tmp_path):
    snapshot = tmp_path / "snapshots" / "0123"
    snapshot.mkdir(parents=True)
    for number, (file, data) in enumerate((SHARDED | {"config.json": b"{}"}).items()):
        write(tmp_path, {f"blobs/{number}": data})
        (snapshot / file).symlink_to(f"../../blobs/{number}")
    assert contents(snapshot) == A | B
    assert checkpoints(tmp_path) == ["snapshots/0123"]
    assert exported_assets(FIRST, tmp_path / "out", cwd=snapshot) == {"config.json": b"{}"}


def test_the_nearest_asset_wins(tmp_path):
    assets = {"tokenizer.json": b"1", "merges.txt": b"2", "config.json": b"3"}
    write(tmp_path / "run", {"config.json": b"3", "tokenizer.json": b"far", "notes.txt": b""})
    write(tmp_path / "run/step", WHOLE | {"tokenizer.json": b"1", "huggingface/merges.txt": b"2"})
    assert exported_assets(tmp_path / "run/step", tmp_path / "a") == assets
    assert exported_assets(f"{tmp_path}/run/step/.", tmp_path / "b") == assets
    other = write(tmp_path / "other", {"vocab.txt": b"4"})
    chosen = exported_assets(tmp_path / "run/step", tmp_path / "c", f"--assets={other}")
    assert chosen == {"vocab.txt": b"4"}
