"""`ckptfs pack` keeps every bit, as ckptfs and an independent reader both find."""

import json
import random
import re
import shutil
import struct
from pathlib import Path

import pytest
from pack import spec_reader
from pack.helpers import saved, weights, write_safetensors
from support import CASES, corpus_case, refusal, run, sha256

FIXTURES = Path(__file__).parent / "fixtures"


def digests(tensors):
    return {name: (dtype, shape, sha256(data)) for name, (dtype, shape, data) in tensors.items()}


def wanted_digests(expected):
    return {n: (t["dtype"], t["shape"], t["sha256"]) for n, t in expected["tensors"].items()}


def read_by_ckptfs(pack, tmp_path):
    """Packing a pack passes all of it through ckptfs's reader."""
    run("pack", pack, tmp_path / "again.pack")
    return spec_reader.read(tmp_path / "again.pack")


def tiling(expected):
    """Cuts matrices by rows and columns in turn."""
    flags = []
    for n, (name, tensor) in enumerate(expected["tensors"].items()):
        if len(tensor["shape"]) >= 2 and re.fullmatch(r"[\w.]+", name):
            whole_bytes = spec_reader.bits_of(tensor["dtype"]) >= 8
            flags += ["--split", f"{name}={-1 if n % 2 and whole_bytes else 0}"]
    return ["--ways", 3, *flags, "--split", "*=0"]


@pytest.mark.parametrize("kind", ["plain", "tiled", "compressed"])
@pytest.mark.parametrize("case", CASES)
def test_corpus_round_trips(case, kind, tmp_path):
    source, expected = corpus_case(case)
    pack = tmp_path / "model.pack"
    flags = {"plain": [], "tiled": tiling(expected), "compressed": ["--compress"]}[kind]
    run("pack", source, pack, *flags)
    found = tensors, values, _ = spec_reader.read(pack)
    assert digests(tensors) == wanted_digests(expected)
    assert read_by_ckptfs(pack, tmp_path) == found
    assert set(values) >= set(expected["blobs"])
    for name, blob in expected["blobs"].items():
        if expected["format"] == "dcp":
            assert sha256(values[name][1]) == blob["sha256"]
    for name in list(values)[:3]:
        assert run("cat", pack, name).stdout == run("cat", source, name).stdout
    run("verify", pack)


@pytest.fixture(scope="module")
def model():
    """Several batches, with frames that compress beside frames that do not."""
    noise = random.Random(1).randbytes
    every_half = struct.pack("<65536H", *range(65536))
    nans = struct.pack("<4I", 0x7FC00001, 0xFFC12345, 0x7F800001, 0x80000000)
    tensors = {
        "bf16": ("BF16", [1500, 2001], weights(1, 1500 * 2001)),
        "noise": ("U8", [3, 100001], noise(300003)),
        "f32": ("F32", [300, 1000], (nans + weights(2, 996, 4)) + weights(3, 299000, 4)),
        "halves": ("F16", [256, 256], every_half),
        "brains": ("BF16", [256, 256], every_half),
        "zeros": ("F64", [70, 10000], bytes(5600000)),
        "f8": ("F8_E4M3", [400, 1000], weights(4, 400000)[1::2]),
        "f6": ("F6_E2M3", [9, 40000], noise(270000)),
    }
    return tensors | {f"small{n}": ("I16", [n], noise(2 * n)) for n in range(0, 3000, 37)}


@pytest.fixture
def source(model, tmp_path):
    return write_safetensors(tmp_path / "model.safetensors", model)


@pytest.mark.parametrize("compress", [[], ["--compress"]])
@pytest.mark.parametrize("tiles", [[], ["--ways=4", "--split=*f*=1", "--split=*=0"]])
def test_large_model_round_trips(model, source, compress, tiles, tmp_path):
    pack, other = tmp_path / "a.pack", tmp_path / "b.pack"
    run("pack", source, pack, *compress, *tiles)
    assert digests(spec_reader.read(pack)[0]) == digests(model)
    assert digests(read_by_ckptfs(pack, tmp_path)[0]) == digests(model)
    run("pack", source, other, "--threads=1", "--io=buffered", *compress, *tiles)
    assert sha256(pack.read_bytes()) == sha256(other.read_bytes())
    rows = model["bf16"][2]
    column = b"".join(rows[row * 4002 + 14 : row * 4002 + 20] for row in range(700, 1400))
    for io in ("direct", "buffered"):
        assert run("cat", pack, "bf16", "700:1400,7:10", f"--io={io}").stdout == column


@pytest.mark.parametrize(
    ("name", "ratio"),
    [("bf16", 0.675), ("f32", 0.85), ("f8", 0.4), ("zeros", 0.01), ("noise", 1.03)],
)
def test_compression_ratio(model, source, name, ratio, tmp_path):
    run("pack", source, tmp_path / "a.pack", "--compress", "--select", name)
    assert (tmp_path / "a.pack").stat().st_size - 4096 <= ratio * len(model[name][2])


def test_a_frame_holds_one_dtype_and_gaps_are_not_stored(tmp_path):
    tensors = {}
    for n in range(20):
        tensors[f"{n}.weight"] = ("BF16", [40000], weights(n, 40000))
        tensors[f"{n}.scale"] = ("F32", [300], weights(n, 300, 4))
        tensors[f"{n}.step"] = ("I64", [], struct.pack("<q", n))
    source = write_safetensors(tmp_path / "a.safetensors", tensors)
    run("pack", source, tmp_path / "a.pack", "--compress")
    pack, owners = spec_reader.Pack(tmp_path / "a.pack"), {}
    for name, (dtype, _, chunks) in pack.tensors.items():
        (offset,) = chunks.values()
        for frame in range(offset >> 16, (offset + len(tensors[name][2]) - 1 >> 16) + 1):
            assert owners.setdefault(frame, dtype) == dtype
    codecs = {"BF16": spec_reader.RANKS, "F32": spec_reader.RANKS, "I64": spec_reader.PLANES}
    assert pack.codecs == [codecs[owners[frame]] for frame in sorted(owners)]
    assert len(pack.raw) < 0.72 * source.stat().st_size
    assert spec_reader.read(tmp_path / "a.pack")[0] == tensors


@pytest.mark.parametrize("flags", [[], ["--compress"]])
def test_a_pipe_and_a_bucket_get_the_same_file(source, flags, bucket, tmp_path):
    run("pack", source, tmp_path / "a.pack", *flags)
    wanted = sha256((tmp_path / "a.pack").read_bytes())
    assert sha256(run("pack", source, "/dev/stdout", *flags).stdout) == wanted
    (tmp_path / "objects").mkdir()
    run("pack", source, bucket(tmp_path / "objects", "no-rename") / "a.pack", *flags)
    assert sha256((tmp_path / "objects" / "a.pack").read_bytes()) == wanted


def test_each_rank_has_one_range(source, tmp_path):
    run("pack", source, tmp_path / "a.pack", "--ways=4", "--split=bf16=1", "--split=f32=0")
    tensors = spec_reader.Pack(tmp_path / "a.pack").tensors
    places = [(at, rank) for n in ("bf16", "f32") for rank, at in enumerate(tensors[n][2].values())]
    assert [rank for _, rank in sorted(places)] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert all(at % 4096 == 0 for at, _ in places)
    assert [size for _, size in tensors["bf16"][2]] == [(1500, 501)] * 3 + [(1500, 498)]


def test_small_tensors_share_pages(tmp_path):
    tensors = {f"t{n}": ("F32", [4], struct.pack("<4f", n, n, n, n)) for n in range(1024)}
    run("pack", write_safetensors(tmp_path / "a.safetensors", tensors), tmp_path / "a.pack")
    assert spec_reader.Pack(tmp_path / "a.pack").data_size == 16384


@pytest.mark.parametrize("flags", [[], ["--ways=2", "--split=3.weight=1"]])
def test_tied_tensors_are_stored_once(flags, tmp_path):
    run("pack", corpus_case("pt_tied")[0], tmp_path / "a.pack", *flags)
    run("pack", tmp_path / "a.pack", tmp_path / "b.pack", *flags)
    tensors = spec_reader.Pack(tmp_path / "b.pack").tensors
    assert tensors["0.weight"] == tensors["3.weight"]
    assert len(tensors["0.weight"][2]) == (2 if flags else 1)


def test_options_apply(tmp_path):
    data = struct.pack("<2f", 1.5, -2)
    tensors = {name: ("F32", [2], data) for name in ("m.a", "m.norm", "optim")}
    source = write_safetensors(tmp_path / "a.safetensors", tensors)
    flags = ["--select=m.*", "--strip=m.", "--dtype=f16", "--keep=*norm"]
    run("pack", source, tmp_path / "a.pack", *flags)
    wanted = {"a": ("F16", [2], struct.pack("<2e", 1.5, -2)), "norm": ("F32", [2], data)}
    assert spec_reader.read(tmp_path / "a.pack")[0] == wanted


def test_assets_travel(tmp_path):
    source = corpus_case("st_hf_sharded")[0]
    run("pack", source, tmp_path / "a.pack", "--compress")
    run("export", tmp_path / "a.pack", tmp_path / "out")
    for name in ("config.json", "generation_config.json"):
        assert spec_reader.read(tmp_path / "a.pack")[2][name] == (source / name).read_bytes()
        assert json.loads((tmp_path / "out" / name).read_text())


def test_source_is_never_replaced(tmp_path, mount):
    source = shutil.copytree(corpus_case("st_hf_sharded")[0], tmp_path / "model")
    before = {path: path.read_bytes() for path in source.iterdir()}
    (tmp_path / "link").symlink_to(source)
    point = mount(source)
    for path in before:
        assert "file of the source" in refusal("pack", source, tmp_path / "link" / path.name)
        assert "file of the mounted source" in refusal("pack", point, path)
    assert {path: path.read_bytes() for path in source.iterdir()} == before
    run("pack", point, tmp_path / "a.pack")
    assert spec_reader.read(tmp_path / "a.pack")[2]["config.json"] == before[source / "config.json"]


def test_bad_destinations(tmp_path):
    source = corpus_case("st_single")[0]
    assert "not a regular file" in refusal("pack", source, tmp_path)
    assert "No such file" in refusal("pack", source, tmp_path / "absent" / "a.pack")
    assert "absent/: names a folder" in refusal("pack", source, f"{tmp_path}/absent/")
    assert not list(tmp_path.iterdir())


def test_a_private_pack_stays_private(tmp_path):
    pack = tmp_path / "a.pack"
    pack.touch(0o600)
    run("pack", corpus_case("st_single")[0], pack)
    assert pack.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("plain.pack", "pt_tied"),
        ("tiled.pack", "st_hf_sharded"),
        ("compressed.pack", "dcp_dtypes"),
        ("values.pack", "dcp_single"),
    ],
)
def test_version_1_still_opens(name, case, tmp_path):
    found = read_by_ckptfs(FIXTURES / name, tmp_path)
    assert digests(found[0]) == wanted_digests(corpus_case(case)[1])
    assert found == spec_reader.read(FIXTURES / name)


def test_version_1_planes_still_open(tmp_path):
    pack = spec_reader.Pack(FIXTURES / "planes.pack")
    assert [pack.raw[offset] for offset, length in pack.frames if length < 65536] == [1, 2, 4]
    tensors = read_by_ckptfs(FIXTURES / "planes.pack", tmp_path)[0]
    assert [data for *_, data in tensors.values()] == [bytes(range(256)) * 256] * 3


def test_version_1_folder_still_opens(tmp_path):
    assert read_by_ckptfs(FIXTURES / "folder", tmp_path) == saved(1, 2)


def test_version_2_still_opens(tmp_path):
    found = read_by_ckptfs(FIXTURES / "v2-tiled.pack", tmp_path)
    assert digests(found[0]) == wanted_digests(corpus_case("st_hf_sharded")[1])
    assert found == spec_reader.read(FIXTURES / "v2-tiled.pack")
    assert read_by_ckptfs(FIXTURES / "v2-folder", tmp_path) == saved(1, 2)


def every_codec():
    """Exponents that halve in frequency, so that every round and some escapes are needed."""

    def values(width, shift, mask=-1):
        words = [
            (((n & -n).bit_length() << shift) | n * 40503 % (1 << shift)) & mask
            for n in range(1, 4096 // width + 1)
        ]
        words[::97] = [n * 2654435761 % 256**width & mask for n in range(len(words[::97]))]
        return [len(words)], b"".join(word.to_bytes(width, "little") for word in words)

    return {
        "bf16": ("BF16", *values(2, 7)),
        "f16": ("F16", *values(2, 10)),
        "f32": ("F32", *values(4, 23)),
        "no low halves": ("C64", [512], values(4, 23, ~0xFFFF)[1]),
        "e4m3": ("F8_E4M3", *values(1, 3)),
        "e5m2": ("F8_E5M2", *values(1, 2)),
        "planes": ("I32", [1024], b"\1\2\3\4" * 1024),
        "raw": ("U8", [4096], random.Random(1).randbytes(4096)),
    }


def test_version_2_codecs_still_open(tmp_path):
    pack = FIXTURES / "v2-codecs.pack"
    assert spec_reader.Pack(pack).codecs == [2] * 6 + [1, 0]
    assert spec_reader.read(pack)[0] == read_by_ckptfs(pack, tmp_path)[0] == every_codec()
