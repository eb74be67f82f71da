"""What ckptfs does not read is named, and a fault is laid at the right tensor's door."""

import gzip
import io
import json
import pickle
import tarfile
import zipfile

import pytest
from formats.craft import contents, index, raw_safetensors, safetensors, write
from support import refusal


def tar():
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=tarfile.PAX_FORMAT) as archive:
        archive.addfile(tarfile.TarInfo("sys_info"))
    return data.getvalue()


def zipped(*names):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name in names:
            archive.writestr(f"m/{name}", b"")
    return data.getvalue()


FILES = {
    "GGUF": b"GGUF\3\0\0\0" + bytes(16),
    "a tar archive": tar(),
    "gzip": gzip.compress(safetensors({"w": b"1"})),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(16),
    "pickle protocol 0 or 1": pickle.dumps(0x1950A86A20F9469CFC6C, 1),
    "TorchScript": zipped("data/0", "data.pkl", "constants.pkl"),
}


@pytest.mark.parametrize("name", ["model", "a.pth", "model.safetensors"])
@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_named_by_its_content(tmp_path, kind, name):
    path = write(tmp_path, {name: FILES[kind]}) / name
    assert kind in refusal("ls", path).removeprefix(f"ckptfs: {path}")


@pytest.mark.parametrize(
    ("file", "kind"), [("_CHECKPOINT_METADATA", "an Orbax checkpoint"), ("q4.gguf", "a GGUF model")]
)
def test_a_folder_is_named_by_its_files(tmp_path, file, kind):
    write(tmp_path, {file: b"{}", "config.json": b"{}"})
    assert f"it is {kind}" in refusal("ls", tmp_path)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([("a", 0), ("b", 1), ("b", 1), ("c", 2)], "duplicate name 'b'"),
        ([("a", 0), ("b", 1), ("a", 2)], "duplicate name 'a'"),
        ([("a", 900), ("b", 1), ("c", 2)], "tensor 'a': truncated"),
        ([("a", 0), ("b", 900), ("c", 2)], "tensor 'b': truncated"),
        ([("a", 0), ("b", 0), ("c", 2)], "tensor 'b': its data overlaps that of 'a'"),
    ],
)
def test_the_tensor_at_fault(tmp_path, entries, cause):
    entry = {"dtype": "U8", "shape": [1]}
    items = (f'"{key}":{json.dumps(entry | {"data_offsets": [at, at + 1]})}' for key, at in entries)
    write(tmp_path, {"model.safetensors": raw_safetensors("{" + ",".join(items) + "}", b"123")})
    assert cause in refusal("ls", tmp_path)


def test_a_name_that_only_the_index_has_can_be_excluded(tmp_path):
    listed = index({"w": "a.safetensors", "gone": "a.safetensors"})
    write(
        tmp_path,
        {"a.safetensors": safetensors({"w": b"1"}), "model.safetensors.index.json": listed},
    )
    assert "tensor 'gone': its shard a.safetensors does not hold it" in refusal("ls", tmp_path)
    assert contents(tmp_path, "--exclude=gone") == {"w": b"1"}
