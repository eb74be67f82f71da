"""Damaged and unsupported checkpoints are refused with the file, the tensor and the cause."""

import json
import os
import pickle
import struct
import zipfile

import pytest
from formats.craft import (
    Chunk,
    Raw,
    call,
    contents,
    dcp,
    index,
    name,
    pairs,
    raw_safetensors,
    safetensors,
    tensor,
    torch_zip,
    write,
)
from support import corpus_case, refusal, run

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n"
HTML = b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>"
INDEX = "model.safetensors.index.json"
ENTRY = '{"dtype":"U8","shape":[1],"data_offsets":[%d,%d]}'
GOOD = safetensors({"w": b"abcd"})


def entry(data=b"abcd", **fields):
    fields = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} | fields
    return raw_safetensors({"w": fields}, data)


def doubling(levels, leaf):
    for _ in range(levels):
        leaf = [leaf, leaf]
    return leaf


def cycle():
    value = {}
    value["w"] = value
    return value


def python_zip(value):
    return torch_zip(pickle.dumps(value, 2))


SAFETENSORS = {
    "truncated data": (GOOD[:-1], "tensor 'w': truncated"),
    "truncated header": (GOOD[:20], "truncated: it ends inside its header"),
    "trailing bytes": (GOOD + b"x", "1 bytes follow the last tensor"),
    "gap": (entry(b"abcde", data_offsets=[1, 5]), "tensor 'w': its data follows a gap"),
    "overlap": (
        raw_safetensors(f'{{"a":{ENTRY % (0, 1)},"b":{ENTRY % (0, 1)}}}', b"x"),
        "tensor 'b': its data overlaps",
    ),
    "duplicate name": (
        raw_safetensors(f'{{"w":{ENTRY % (0, 1)},"\\u0077":{ENTRY % (1, 2)}}}', b"xy"),
        "duplicate name 'w'",
    ),
    "duplicate field": (
        raw_safetensors('{"w":{"dtype":"U8","dtype":"I8"}}'),
        "tensor 'w': duplicate key 'dtype'",
    ),
    "wrong length": (entry(shape=[5]), "tensor 'w': its shape and dtype disagree"),
    "overflowing shape": (entry(shape=[2**62, 2**62]), "tensor 'w': its size overflows"),
    "overflowing number": (entry(shape=[2**64]), "tensor 'w': a size overflows"),
    "negative size": (entry(shape=[-4]), "tensor 'w': bad JSON at byte"),
    "many dimensions": (entry(shape=[1] * 16 + [4]), "tensor 'w': a list has more than 16"),
    "unknown dtype": (entry(dtype="Q4"), "tensor 'w': unknown dtype 'Q4'"),
    "deep JSON": (raw_safetensors('{"w":{"x":' + "[" * 100_000), "nests too deeply"),
    "large field": (entry(x=[0] * 1_000_000), "JSON field is past the limit"),
    "large header": (struct.pack("<Q", 10**9) + b"{}", "past the limit of 100000000 bytes"),
    "broken UTF-8": (GOOD.replace(b'"w"', b'"\xff"'), "bad JSON"),
    "random bytes": (bytes(range(256)), "not a safetensors file"),
}

FOUR = {"w": tensor([4])}
TORCH = {
    "truncated": (torch_zip(FOUR, b"abcd")[:-30], "bad zip: truncated"),
    "missing storage": (torch_zip(FOUR), "tensor 'w': storage '0' is missing"),
    "short storage": (torch_zip(FOUR, b"abc"), "tensor 'w': storage '0' is missing or has the"),
    "changed pickle": (
        torch_zip(FOUR, b"abcd").replace(b"ByteStorage", b"CharStorage"),
        "'data.pkl' fails its CRC check",
    ),
    "long strides": (
        torch_zip({"w": tensor([4], strides=[2])}, b"abcd"),
        "tensor 'w': its size and strides reach past its storage",
    ),
    "late offset": (
        torch_zip({"w": tensor([4], offset=1)}, b"abcd"),
        "tensor 'w': its size and strides reach past its storage",
    ),
    "negative strides": (
        torch_zip({"w": tensor([4], strides=[-1], offset=3)}, b"abcd"),
        "tensor 'w': its offset or strides are negative",
    ),
    "overflowing shape": (
        torch_zip({"w": tensor([2**40, 2**40], strides=[0, 0], count=4)}, b"abcd"),
        "tensor 'w': its size overflows",
    ),
    "duplicate key": (torch_zip(pairs(("w", 1), ("w", 2))), "duplicate name 'w'"),
    "names that collide": (torch_zip({"a.b": 1, "a": {"b": 2}}), "duplicate name 'a.b'"),
    "unknown dtype": (
        torch_zip({"w": tensor([4], storage="Odd")}, b"abcd"),
        "tensor 'w': unknown dtype 'torch.OddStorage'",
    ),
    "subclass": (
        torch_zip({"w": call("torch._tensor._rebuild_from_type_v2", None, name("a.B"), (), {})}),
        "tensor 'w': tensors made by 'a.B' are not supported",
    ),
    "cycle": (python_zip(cycle()), "has a cycle or nests deeper than 100"),
    "deep nesting": (torch_zip(Raw(b"N" + b"\x85" * 1_000_000)), "nests deeper than 100"),
    "many entries": (python_zip(doubling(60, {"a": 1})), "expands past the limit"),
    "long search": (python_zip(doubling(60, [1])), "expands past the limit"),
    "much text": (python_zip(["x" * 100_000] * 10_000), "expands past the limit"),
    "many copies": (
        torch_zip(
            Raw(
                name("builtins.set")
                + b"q\x00]("
                + b"N" * 10_000
                + b"e\x85q\x01"
                + b"h\x00h\x01R" * 10_000
            )
        ),
        "expands past the limit",
    ),
    "far memo index": (torch_zip(Raw(b"Nr\xff\xff\xff\x7f")), "memo index is out of range"),
    "endless string": (torch_zip(Raw(b"\x8d" + b"\xff" * 8)), "bad pickle at byte 11: truncated"),
    "deflated": (
        torch_zip(FOUR, b"abcd", compression=zipfile.ZIP_DEFLATED),
        "'data.pkl' is compressed",
    ),
    "TorchScript": (torch_zip({}, **{"constants.pkl": b""}), "TorchScript"),
    "truncated legacy": (
        corpus_case("pt_legacy")[0].read_bytes()[:-1],
        "truncated: it ends inside",
    ),
}

TWO = dcp(8, Chunk(0, 4), Chunk(4, 4, file="__1_0.distcp"))
DISAGREES = "__0_0.distcp: tensor 'w': the stored item disagrees with the metadata"
FOLDERS = {
    "missing shard": (
        {"a.safetensors": GOOD, INDEX: index({"w": "a.safetensors", "v": "b.safetensors"})},
        "b.safetensors: this shard is missing",
    ),
    "shards without index": (
        {"model-00001-of-00002.safetensors": GOOD},
        "shards are missing: it has 1 of 2",
    ),
    "tensor not in its shard": (
        {"a.safetensors": GOOD, INDEX: index({"v": "a.safetensors"})},
        f"{INDEX}: tensor 'v': its shard a.safetensors does not hold it",
    ),
    "duplicate in index": (
        {INDEX: b'{"weight_map":{"w":"a","w":"b"}}'},
        f"{INDEX}: duplicate name 'w'",
    ),
    "truncated index": ({INDEX: index({"w": "a"})[:-3]}, f"{INDEX}: bad JSON"),
    "index in UTF-16": ({INDEX: index({"w": "a"}).decode().encode("utf-16")}, "UTF-16"),
    "pointer for index": ({INDEX: LFS}, f"{INDEX}: a git-lfs pointer"),
    "pointer for shard": ({"a.safetensors": LFS, INDEX: index({"w": "a.safetensors"})}, "git-lfs"),
    **{
        f"path {path}": ({INDEX: index({"w": path})}, "leaves the folder")
        for path in ["../a", "a/../../b", "..\\a", "/a", "C:\\a"]
    },
    "DCP path": ({".metadata": dcp(4, Chunk(0, 4, file="../a"))[".metadata"]}, "leaves the folder"),
    "DCP missing shard": (
        {file: TWO[file] for file in ["__0_0.distcp", ".metadata"]},
        "__1_0.distcp: this shard is missing",
    ),
    "DCP truncated shard": (
        TWO | {"__1_0.distcp": TWO["__1_0.distcp"][:-1]},
        "__1_0.distcp: tensor 'w': truncated",
    ),
    "DCP pointer for shard": (TWO | {"__1_0.distcp": LFS}, "__1_0.distcp: a git-lfs pointer"),
    "DCP truncated metadata": (TWO | {".metadata": TWO[".metadata"][:-9]}, ".metadata: bad pickle"),
    "DCP empty metadata": (TWO | {".metadata": b""}, ".metadata: an empty file"),
    "DCP other pickle": (TWO | {".metadata": pickle.dumps([1])}, ".metadata: not DCP metadata"),
    "DCP no metadata": ({"__0_0.distcp": TWO["__0_0.distcp"]}, "it has no .metadata"),
    "DCP hole": (dcp(8, Chunk(0, 3), Chunk(4, 4)), "tensor 'w': its chunks leave a hole"),
    "DCP rank unfinished": (
        {k.replace(".metadata", "__0.metadata"): v for k, v in dcp(8, Chunk(0, 4)).items()},
        "tensor 'w': it has holes: a rank's metadata is missing",
    ),
    "DCP rank still writing": (
        {k.replace(".metadata", "__0.metadata"): v for k, v in dcp(4, Chunk(0, 4)).items()}
        | {"__1_0.distcp": b""},
        "__1.metadata: it is missing: the rank that wrote __1_0.distcp has not finished",
    ),
    "DCP overlap": (dcp(8, Chunk(0, 5), Chunk(4, 4)), "tensor 'w': chunks 0:5 in __0_0.distcp and"),
    "DCP duplicate key": (dcp(4, Chunk(0, 4), Chunk(0, 4)), "tensor 'w': duplicate key"),
    "DCP chunk outside": (dcp(3, Chunk(0, 4)), "tensor 'w': a chunk lies outside its shape"),
    "DCP overflow": (dcp(2**62, Chunk(0, 4)), "tensor 'w': its size overflows"),
    "DCP unknown dtype": (dcp(4, Chunk(0, 4), dtype="qint8"), "'w': unknown dtype 'torch.qint8'"),
    "DCP other shape": (dcp(4, Chunk(0, 4, torch_zip(tensor([2, 2]), b"abcd"))), DISAGREES),
    "DCP other dtype": (dcp(4, Chunk(0, 4), dtype="int8"), DISAGREES),
    "DCP no tensor": (dcp(4, Chunk(0, 4, torch_zip(1))), DISAGREES),
    "DCP long strides": (
        dcp(4, Chunk(0, 4, torch_zip(tensor([4], strides=[9]), b"abcd"))),
        "__0_0.distcp: tensor 'w': its size and strides reach past",
    ),
    "DCP transform": (
        dcp(4, Chunk(0, 4, transforms=["stream.rot13/1"])),
        "tensor 'w': the transform 'stream.rot13/1' is not supported",
    ),
    "DCP bad zstd": (
        dcp(4, Chunk(0, 4, transforms=["stream.zstd/1"])),
        "__0_0.distcp: tensor 'w': bad zstd frame",
    ),
    "numbered shard missing beside another file": (
        {
            "m-1-of-2.safetensors": safetensors({"w": b"1"}),
            "x.safetensors": safetensors({"x": b"2"}),
        },
        "shards are missing: it has 1 of 2 like m-1-of-2.safetensors",
    ),
    "ranks missing": ({"model_world_size_2_rank_0.pt": torch_zip({})}, "it has 1 of 2 ranks"),
    "ranks of two saves": (
        {f"model_world_size_{size}_rank_0.pt": torch_zip({}) for size in (1, 2)},
        "it mixes two saves",
    ),
}


def assert_refused(path, cause):
    message = refusal("cat", path, "w")
    assert str(path) in message
    assert cause in message


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", "last.CKPT"])
@pytest.mark.parametrize(
    ("data", "cause"), [(b"", "an empty file"), (LFS, "a git-lfs pointer"), (HTML, "an HTML")]
)
def test_stand_in(tmp_path, file, data, cause):
    assert_refused(write(tmp_path, {file: data}) / file, f"{file}: {cause}")


@pytest.mark.parametrize("case", SAFETENSORS)
def test_safetensors(tmp_path, case):
    data, cause = SAFETENSORS[case]
    assert_refused(write(tmp_path, {"a.safetensors": data}) / "a.safetensors", cause)


@pytest.mark.parametrize("case", TORCH)
def test_torch(tmp_path, case):
    data, cause = TORCH[case]
    assert_refused(write(tmp_path, {"a.pt": data}) / "a.pt", cause)


@pytest.mark.parametrize("case", FOLDERS)
def test_folder(tmp_path, case):
    files, cause = FOLDERS[case]
    assert_refused(write(tmp_path, files), cause)


def test_the_crafted_files_are_sound_without_their_faults(tmp_path):
    write(tmp_path, {"a.safetensors": entry(), "a.pt": torch_zip(FOUR, b"abcd")})
    assert contents(tmp_path / "a.safetensors") == contents(tmp_path / "a.pt") == {"w": b"abcd"}
    assert contents(write(tmp_path / "dcp", TWO)) == {"w": bytes(range(8))}


def test_a_hole_spares_the_boxes_beside_it(tmp_path):
    write(tmp_path, dcp(8, Chunk(0, 3), Chunk(4, 4)))
    assert run("cat", tmp_path, "w", "4:8").stdout == bytes(range(4, 8))
    run("verify", tmp_path, status=1)


def test_metadata_past_the_limit(tmp_path):
    os.truncate(write(tmp_path, TWO) / ".metadata", 3 << 30)
    assert_refused(tmp_path, "its pickle is past the limit of 2 GiB")


def test_options_can_leave_out_what_is_unsupported(tmp_path):
    root = FOUR | {"s": call("torch._utils._rebuild_sparse_tensor")}
    path = write(tmp_path, {"a.pt": torch_zip(root, b"abcd")}) / "a.pt"
    assert_refused(path, "tensor 's': sparse tensors are not supported")
    assert contents(path, "--exclude=s") == contents(path, "--select=w") == {"w": b"abcd"}


def test_one_rank_is_not_the_whole():
    folder, _ = corpus_case("dcp_hf_distributed")
    assert "one rank's parts" in refusal("ls", min(folder.iterdir()))
    assert "name its folder" in refusal("ls", corpus_case("dcp_shard1")[0] / "__0_0.distcp")


def test_a_pickle_runs_nothing(tmp_path):
    mark = tmp_path / "ran"
    path = write(tmp_path, {"a.pt": torch_zip({"x": call("os.mkdir", str(mark))})}) / "a.pt"
    assert run("cat", path, "x").stdout.decode() == f"os.mkdir({json.dumps(str(mark))})\n"
    assert not mark.exists()
