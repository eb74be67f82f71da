"""Every checkpoint of the corpus reads as its writer saved it."""

import ast
import json
import shutil
import struct

import pytest
from formats.craft import contents, manifest
from support import CASES, ROOT, corpus_case, run, sha256


def box_name(chunk):
    terms = zip(chunk["offsets"], chunk["sizes"], strict=True)
    return ",".join(f"{start}:{start + size}" for start, size in terms)


@pytest.mark.parametrize("case", CASES)
def test_tensors(case):
    path, expected = corpus_case(case)
    found = manifest(path)
    assert found["format"] == expected["format"]
    assert set(found["tensors"]) == set(expected["tensors"])
    for name, tensor in expected["tensors"].items():
        shown = found["tensors"][name]
        chunks = [chunk for chunk in tensor["chunks"] if all(chunk["sizes"])]
        assert (shown["dtype"], shown["shape"]) == (tensor["dtype"], tensor["shape"])
        assert list(map(box_name, shown["chunks"])) == list(map(box_name, chunks))
        if "\0" not in name:  # no argument can hold one
            assert sha256(run("cat", path, "--", name).stdout) == tensor["sha256"], name
    run("verify", path)


@pytest.mark.parametrize("case", CASES)
def test_values(case):
    path, expected = corpus_case(case)
    assert set(manifest(path)["values"]) == set(expected["blobs"])
    for name, blob in expected["blobs"].items():
        text = run("cat", path, "--", name).stdout
        try:
            plain = json.dumps(ast.literal_eval(blob["repr"]))
        except (ValueError, SyntaxError, TypeError):
            assert text.strip()
        else:
            assert json.loads(text) == json.loads(plain), name


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("dcp_")])
def test_blobs_are_the_stored_bytes(mount, case):
    path, expected = corpus_case(case)
    point = mount(path)
    for name, value in json.loads((point / "manifest.json").read_text())["values"].items():
        stored = (point / "blobs" / value["file"]).read_bytes()
        assert sha256(stored) == expected["blobs"][name]["sha256"]


def test_a_file_for_each_rank_from_torch_2_6():
    counts = {"uneven": 15, "plain": 4, "both": 24, "replicas": 10}
    expected = {name: struct.pack(f"<{n}f", *range(n)) for name, n in counts.items()}
    assert contents(ROOT / "tests/formats/fixtures/ranks_torch26") == expected


@pytest.mark.parametrize(
    ("case", "file"), [("pt_tied", "model.pt"), ("dcp_shard1", "__1_0.distcp")]
)
def test_verify_names_the_tensor_with_a_flipped_bit(tmp_path, case, file):
    source, expected = corpus_case(case)
    folder = shutil.copytree(source if source.is_dir() else source.parent, tmp_path / "copy")
    path = folder if source.is_dir() else folder / file
    name, chunk = next(
        (name, tensor["chunks"][1 if source.is_dir() else 0])
        for name, tensor in expected["tensors"].items()
        if len(tensor["shape"]) == 2
    )
    data = bytearray((folder / file).read_bytes())
    data[data.index(run("cat", path, name, box_name(chunk)).stdout)] ^= 1
    (folder / file).write_bytes(data)
    if source.is_dir():
        (folder / ".metadata").touch()
    done = run("verify", path, status=1)
    assert f"{file}: tensor '{name}': " in (done.stdout + done.stderr).decode()
    assert b"CRC" in done.stdout + done.stderr
