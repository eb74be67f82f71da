"""The safetensors/ and npy/ views, and ckptfs export, as the real libraries read them."""

import json
import os
import random
import resource
import signal
import struct

import numpy as np
import pytest
import safetensors
from support import CASES, corpus_case, refusal, run, sha256

ONE = ("U8", [1], b"\x01")
INDEX = "model.safetensors.index.json"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def header_of(file):
    with file.open("rb") as f:
        (length,) = struct.unpack("<Q", f.read(8))
        return 8 + length, json.loads(f.read(length))


@pytest.mark.parametrize("case", CASES)
def test_corpus_exports_what_the_view_shows(case, mount, tmp_path):
    path, expected = corpus_case(case)
    lacking = [name for name, t in expected["tensors"].items() if t["dtype"] in ("C32", "C128")]
    options = ["recipe=none", *(f"exclude={name}" for name in lacking)]
    run("export", path, tmp_path / "out", *(f"--{option}" for option in options))
    point = mount(path, *options)
    run("export", point, tmp_path / "again", "--recipe=none")
    files = contents(tmp_path / "out")
    assert files == contents(point / "safetensors") == contents(tmp_path / "again")
    wanted = {
        name.replace("_orig_mod.", ""): (tensor["dtype"], tensor["shape"], tensor["sha256"])
        for name, tensor in expected["tensors"].items()
        if name not in lacking
    }
    found = dict(safetensors.deserialize(files["model.safetensors"]))
    assert {n: (t["dtype"], t["shape"], sha256(t["data"])) for n, t in found.items()} == wanted
    assert json.loads(files[INDEX]) == {
        "metadata": {"total_size": sum(len(tensor["data"]) for tensor in found.values())},
        "weight_map": dict.fromkeys(wanted, "model.safetensors"),
    }


def test_assets_come_along(tmp_path):
    path, _ = corpus_case("st_hf_sharded")
    run("export", path, tmp_path / "out")
    for name in "config.json", "generation_config.json":
        assert (tmp_path / "out" / name).read_bytes() == (path / name).read_bytes()


@pytest.mark.parametrize("stem", ["adapter_model", "diffusion_pytorch_model"])
def test_names_that_other_libraries_need_are_kept(stem, tmp_path, write_safetensors):
    run("export", write_safetensors({"w": ONE}, f"{stem}.fp16.safetensors"), tmp_path / "out")
    index = json.loads((tmp_path / "out" / f"{stem}.safetensors.index.json").read_text())
    assert index["weight_map"] == {"w": f"{stem}.safetensors"}
    assert (tmp_path / "out" / f"{stem}.safetensors").exists()


def test_tensors_are_aligned(tmp_path, write_safetensors):
    sizes = {"U8": 1, "F16": 2, "F32": 4, "F64": 8}
    source = write_safetensors({dtype: (dtype, [3], bytes(3 * n)) for dtype, n in sizes.items()})
    run("export", source, tmp_path / "out")
    start, header = header_of(tmp_path / "out/model.safetensors")
    assert all((start + header[dtype]["data_offsets"][0]) % n == 0 for dtype, n in sizes.items())


def test_a_large_model_is_sharded(tmp_path, mount):
    sizes, header, end = {"a": 3, "b": 2, "c": 1, "d": 7, "e": 1}, {}, 0
    for name, size in sizes.items():
        count = size * 10**9
        header[name] = {"dtype": "U8", "shape": [count], "data_offsets": [end, end + count]}
        end += count
    text = json.dumps(header).encode()
    with (tmp_path / "sparse.safetensors").open("wb") as f:
        f.write(struct.pack("<Q", len(text)) + text)
        for name, entry in header.items():
            f.seek(8 + len(text) + entry["data_offsets"][1] - 1)
            f.write(name.encode())
    view = mount(tmp_path / "sparse.safetensors") / "safetensors"
    shards = json.loads((view / INDEX).read_text())["weight_map"]
    numbers = {"a": 1, "b": 1, "c": 2, "d": 3, "e": 4}
    assert shards == {n: f"model-0000{i}-of-00004.safetensors" for n, i in numbers.items()}
    for name, shard in shards.items():
        with safetensors.safe_open(view / shard, "np") as f:
            assert f.get_slice(name).get_shape() == header[name]["shape"]
        start, entries = header_of(view / shard)
        with (view / shard).open("rb") as f:
            f.seek(start + entries[name]["data_offsets"][1] - 2)
            assert f.read(2) == b"\0" + name.encode()


def test_compiled_prefixes_are_dropped(tmp_path, write_safetensors):
    names = ["_orig_mod.a", "b._orig_mod._orig_mod.c", "my_orig_mod.d"]
    run("export", write_safetensors(dict.fromkeys(names, ONE)), tmp_path / "out")
    index = json.loads((tmp_path / "out" / INDEX).read_text())
    assert list(index["weight_map"]) == ["a", "b.c", "my_orig_mod.d"]


def test_refusals_name_the_tensor(tmp_path, write_safetensors):
    out = tmp_path / "out"
    message = refusal("export", corpus_case("dcp_dtypes")[0], out, "--exclude=complex32")
    assert "tensor 'complex128': safetensors has no dtype C128" in message
    clash = write_safetensors({"a": ONE, "_orig_mod.a": ONE})
    assert "tensor '_orig_mod.a'" in refusal("export", clash, out)
    reserved = write_safetensors({"_orig_mod.__metadata__": ONE})
    assert "does not allow this name" in refusal("export", reserved, out)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_the_source_is_never_replaced(tmp_path, write_safetensors):
    source = write_safetensors({"w": ONE}, "model/model.safetensors")
    (tmp_path / "link").symlink_to(source.parent)
    before = contents(source.parent)
    for target in source, source.parent, tmp_path / "link":
        assert "not an empty folder" in refusal("export", source, target)
    assert contents(source.parent) == before
    (tmp_path / "empty").mkdir()
    run("export", source, tmp_path / "empty")
    assert sorted(os.listdir(tmp_path / "empty")) == ["model.safetensors", INDEX]


def test_many_batches_and_a_failed_write(tmp_path, write_safetensors):
    generator = random.Random(1)
    data = {f"t{i}": generator.randbytes(generator.randrange(15 << 20)) for i in range(20)}
    source = write_safetensors({name: ("U8", [len(raw)], raw) for name, raw in data.items()})

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (9 << 20, 9 << 20))

    out = tmp_path / "out"
    assert "File too large" in refusal("export", source, out, preexec_fn=limit_file_size)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    run("export", source, out)
    found = safetensors.deserialize((out / "model.safetensors").read_bytes())
    assert {name: sha256(t["data"]) for name, t in found} == {n: sha256(d) for n, d in data.items()}


@pytest.mark.parametrize("case", ["dcp_dtypes", "dcp_2d_mesh", "dcp_single", "pt_views"])
@pytest.mark.parametrize("mmap_mode", [None, "r"])
def test_numpy_loads_every_tensor(case, mmap_mode, mount):
    path, expected = corpus_case(case)
    point = mount(path)
    for name, tensor in json.loads((point / "manifest.json").read_text())["tensors"].items():
        array = np.load(point / "npy" / f"{tensor['file']}.npy", mmap_mode=mmap_mode)
        dtype, raw = tensor["dtype"], array.tobytes()
        assert list(array.shape) == expected["tensors"][name]["shape"]
        if dtype == "BF16":
            raw = np.frombuffer(raw, "<u2")[1::2].tobytes()
        elif dtype == "C32":
            raw = np.frombuffer(raw, "<f4").astype("<f2").tobytes()
        elif dtype.startswith(("F8", "F4")):
            assert array.dtype == np.float32
            raw = None  # the next test has their values
        assert raw is None or sha256(raw) == expected["tensors"][name]["sha256"], name
        del array


@pytest.mark.torch
def test_numpy_gets_narrow_floats_exactly(mount, write_safetensors):
    import torch

    every = bytes(range(256))
    kinds = {"F8_E4M3": "e4m3fn", "F8_E5M2": "e5m2", "F8_E8M0": "e8m0fnu"}
    kinds |= {"F8_E4M3FNUZ": "e4m3fnuz", "F8_E5M2FNUZ": "e5m2fnuz"}
    tensors = {dtype: (dtype, [16, 16], every) for dtype in kinds}
    tensors |= {"F4": ("F4", [32, 16], every), "ragged": ("F4", [2, 3], b"\x10\x32\x54")}
    folder = mount(write_safetensors(tensors)) / "npy"
    for dtype, kind in kinds.items():
        values = torch.frombuffer(bytearray(every), dtype=getattr(torch, f"float8_{kind}"))
        np.testing.assert_array_equal(np.load(folder / f"{dtype}.npy").ravel(), values.float())
    e2m1 = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
    values = [e2m1[nibble] for byte in every for nibble in (byte & 15, byte >> 4)]
    assert np.load(folder / "F4.npy").ravel().tolist() == values
    assert np.load(folder / "ragged.npy").tolist() == [[0, 0.5, 1], [1.5, 2, 3]]


@pytest.mark.parametrize("through", ["path", "pack", "mount"])
def test_metadata_comes_along(through, tmp_path, mount):
    from safetensors.numpy import save_file

    source = tmp_path / "source"
    source.mkdir()
    notes = [{"lora": '{"r": 8}', "é": "a\n\0b"}, {"lora": "later", "more": ""}]
    for i, metadata in enumerate(notes):
        save_file({f"w{i}": np.arange(3.0) + i}, source / f"part{i}.safetensors", metadata)
    if through == "pack":
        run("pack", source, tmp_path / "model.pack")
        source = tmp_path / "model.pack"
    assets = ["--assets", tmp_path]  # which has none
    run("export", mount(source) if through == "mount" else source, tmp_path / "out", *assets)
    assert sorted(contents(tmp_path / "out")) == [
        "model.safetensors",
        "model.safetensors.index.json",
    ]
    with safetensors.safe_open(tmp_path / "out/model.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"} | notes[1] | notes[0]
        assert file.get_tensor("w1").tolist() == [1, 2, 3]
