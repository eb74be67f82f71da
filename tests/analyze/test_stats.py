import json
import pickle
import shutil
import struct
from fractions import Fraction

import numpy as np
import pytest
from analyze.files import NUMPY_DTYPES, on_terminal, random_f4, report, save, spread_floats
from support import corpus_case, refusal, run


def assert_like_numpy(found, values):
    finite = values[np.isfinite(values)]
    assert (found["count"], found["zero"]) == (values.size, np.sum(values == 0))
    assert found["nan"] == np.isnan(values).sum()
    assert found["inf"] == values.size - finite.size - found["nan"]
    if not finite.size:
        assert [found[key] for key in ("min", "max", "mean", "std")] == [None] * 4
        return
    if np.iscomplexobj(finite):
        finite = np.abs(finite.astype(np.complex128))
        assert [found["min"], found["max"]] == pytest.approx([finite.min(), finite.max()], 1e-15)
    else:
        assert [found["min"], found["max"]] == [finite.min().item(), finite.max().item()]
    finite = finite.astype(np.float64)
    assert found["mean"] == pytest.approx(finite.mean(), rel=0, abs=1e-13 * np.abs(finite).mean())
    assert found["std"] == pytest.approx(finite.std(), rel=1e-11, abs=0)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_numpy_dtypes(tmp_path, dtype):
    rng, code = np.random.default_rng(0), np.dtype(NUMPY_DTYPES[dtype])
    tensors = {}
    for shape in [(), (0, 3), (1,), (31,), (33,), (1025,), (3, 5, 7), (1201, 1003)]:
        count = int(np.prod(shape))
        if code.kind in "fc":
            values = rng.normal(1, 3, count) + (1j * rng.random(count) if code.kind == "c" else 0)
        else:
            values = np.frombuffer(rng.bytes(8 * count), np.int64) >> (63 if code == "?" else 0)
        values = values.astype(code)
        values[2::7] = 0
        tensors[str(shape)] = values.reshape(shape)
    found = report("stats", save(tmp_path / "x", tensors))["tensors"]
    assert list(found) == list(tensors)
    for name, values in tensors.items():
        assert_like_numpy(found[name], values)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8"])
def test_nan_and_inf_are_counted_and_left_out(tmp_path, dtype):
    some = np.random.default_rng(0).normal(size=700_001).astype(dtype)
    some[[0, 5000, -1]] = np.nan
    some[[1, 2, 300_000]] = np.inf, -np.inf, np.inf
    some[10_000:14_000] = np.nan
    tensors = {"some": some, "all": np.full(2000, np.nan, dtype), "none": np.ones(3, dtype)}
    found = report("stats", save(tmp_path / "x", tensors), status=1)
    for name, values in tensors.items():
        assert_like_numpy(found["tensors"][name], values)
    assert (found["nan"], found["inf"]) == (6003, 3)
    assert found["tensors"]["some"]["bad_chunks"] == [
        {"box": "0:700001", "file": "x", "nan": 4003, "inf": 3}
    ]


@pytest.mark.parametrize("shape", [(2000, 1202), (2000, 1201), (2, 3)])
def test_f4(tmp_path, shape):
    tensor, values = random_f4(shape)
    assert_like_numpy(report("stats", save(tmp_path / "x", {"x": tensor}))["tensors"]["x"], values)


def test_f6_has_only_counts(tmp_path):
    path = save(tmp_path / "x", {"x": ("F6_E2M3", (2, 4), np.ones(6, np.uint8))})
    found = report("stats", path)["tensors"]["x"]
    assert (found["count"], found["nan"], found["mean"]) == (8, 0, None)


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_torch_dtypes_and_views(tmp_path):
    import torch

    torch.manual_seed(0)
    codes, wide = torch.randint(0, 256, (5000,), dtype=torch.uint8), torch.randn(1500, 900)
    kinds = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu", "e5m3fnu"]
    tensors = {kind: codes.clone().view(getattr(torch, f"float8_{kind}")) for kind in kinds}
    tensors |= {"bf16": wide.bfloat16(), "wide": wide, "tied": wide, "transposed": wide.T}
    tensors |= {"permuted": wide.view(30, 50, 900).permute(2, 0, 1)[1:, :, ::2]}
    tensors |= {"expanded": wide[0].expand(700, 900)}
    tensors |= {"c128": torch.randn(3000, dtype=torch.complex128)}
    tensors |= {"c32": torch.view_as_complex(torch.randn(3000, 2).half())}
    tensors |= {"bc32": torch.randn(6000).bfloat16().view(torch.bcomplex32)}
    torch.save(tensors, tmp_path / "x.pt")
    found = report("stats", tmp_path / "x.pt", status=1)["tensors"]
    for name, tensor in tensors.items():
        exact = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
        assert_like_numpy(found[name], exact.numpy())


@pytest.mark.parametrize("dtype", ["BF16", "F32"])
@pytest.mark.parametrize("scale", [1e-42, 1, 1e33])
def test_dtypes_measured_in_place(tmp_path, dtype, scale):
    tensor, values = spread_floats(dtype, seed=1, scale=scale)
    found = report("stats", save(tmp_path / "x", {"x": tensor}), status=1)["tensors"]["x"]
    assert_like_numpy(found, values)


def test_hard_numbers(tmp_path):
    noise = np.random.default_rng(0).normal(size=1_000_000)
    tensors = {"offset": (noise + 1e6).astype("f4"), "huge": noise * 1e307, "tiny": noise * 1e-300}
    tensors["constant"] = np.full(1_000_003, 0.1, "f4")
    found = report("stats", save(tmp_path / "x", tensors))["tensors"]
    assert_like_numpy(found["offset"], tensors["offset"])
    assert found["huge"]["std"] == pytest.approx(noise.std() * 1e307, rel=1e-12)
    assert found["tiny"]["std"] == pytest.approx(noise.std() * 1e-300, rel=1e-12, abs=0)
    assert (found["constant"]["mean"], found["constant"]["std"]) == (float(np.float32(0.1)), 0)


@pytest.mark.slow
def test_billions_of_elements(tmp_path):
    """A sparse file of F4 zeros, with 6 and 0.5 at each end."""
    count, path = 2**32 + 2**20, tmp_path / "x"
    header = {"x": {"dtype": "F4", "shape": [count], "data_offsets": [0, count // 2]}}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + b"\x17")
        file.seek(count // 2 - 2, 1)
        file.write(b"\x17")
    found = report("stats", path, "--io=direct")["tensors"]["x"]
    mean = Fraction(13, count)
    assert (found["count"], found["zero"], found["max"]) == (count, count - 4, 6)
    assert found["mean"] == pytest.approx(float(mean), rel=1e-14, abs=0)
    variance = Fraction(145, 2 * count) - mean**2
    assert found["std"] == pytest.approx(float(variance) ** 0.5, rel=1e-14, abs=0)


@pytest.mark.parametrize("case", ["dcp_2d_mesh", "dcp_shard1", "dcp_zstd", "dcp_1d_uneven"])
def test_sharded(case):
    path, _ = corpus_case(case)
    found = report("stats", path, "--dtype=F64")["tensors"]
    for name, stats in found.items():
        data = run("cat", path, name, "--dtype=F64").stdout
        assert_like_numpy(stats, np.frombuffer(data, NUMPY_DTYPES[stats["dtype"]]))


def poisoned_copy(folder):
    """Puts a NaN in one chunk of a DCP checkpoint, and returns its tensor, box and file."""
    shutil.copytree(corpus_case("dcp_2d_mesh")[0], folder)
    tensors = report("ls", folder)["tensors"]
    name = next(n for n, t in tensors.items() if t["dtype"] == "F32" and len(t["chunks"]) == 4)
    box = tensors[name]["chunks"][2]["file"]
    data = run("cat", folder, name, box).stdout
    (file,) = (file for file in folder.iterdir() if data in file.read_bytes())
    file.write_bytes(file.read_bytes().replace(data, data[:-4] + struct.pack("<f", np.nan)))
    (folder / ".metadata").touch()  # or the shard looks like part of an unfinished save
    return name, box, file.name


def test_names_the_chunk_and_file(tmp_path, mount):
    name, box, file = poisoned_copy(tmp_path / "ckpt")
    point = mount(tmp_path / "ckpt")
    finding = f"1 NaN in chunk {box} of {file}\n"
    assert finding in (point / "stats" / name).read_text()
    for source in (tmp_path / "ckpt", point):
        assert run("stats", source, status=1).stdout.decode().endswith(f"  {name}: {finding}")


def test_text_in_a_mount(tmp_path, mount):
    tensors = {"x": np.arange(-2, 8, dtype="i8"), "z": np.array(3 - 4j, "c8")}
    folder = mount(save(tmp_path / "x", tensors)) / "stats"
    assert (folder / "x").read_text().splitlines() == [
        *("dtype  I64", "count  10", "min    -2", "max    7", "mean   2.5", "std    2.87228"),
        *("nan    0", "inf    0", "zero   1", "first  -2 -1 0 1 2 3 4 5 ..."),
    ]
    assert {"max    5", "first  3-4j"} < set((folder / "z").read_text().splitlines())


def make_run(folder, values):
    for step, value in values.items():
        save(folder / f"step{step}" / "model.safetensors", {"w": np.array([1, value], "f4")})


def test_a_run_goes_in_step_order(tmp_path):
    make_run(tmp_path, {100: np.nan, 9: 1, 20: np.inf, 10: 2})
    found = report("stats", tmp_path, status=1)
    steps = [str(tmp_path / f"step{step}") for step in (9, 10, 20, 100)]
    assert [checkpoint["path"] for checkpoint in found["checkpoints"]] == steps
    assert found["first_bad"] == steps[2]
    text = run("stats", tmp_path, status=1).stdout.decode()
    assert f"First in {steps[2]}." in text
    assert text.endswith("  w: 1 Inf in chunk 0:2 of model.safetensors\n")


def test_an_unreadable_step_is_trouble_but_hides_nothing(tmp_path):
    make_run(tmp_path, {1: 1, 2: 2, 3: 3})
    assert report("stats", tmp_path)["first_bad"] is None
    cut = tmp_path / "step2" / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-1])
    done = run("stats", tmp_path, status=2)
    assert str(cut) in done.stderr.decode()
    assert b"No NaN" not in done.stdout
    make_run(tmp_path, {3: np.nan})
    found = report("stats", tmp_path, status=1)
    assert ["error" in step for step in found["checkpoints"]] == [False, True, False]


def test_a_runs_final_model_comes_last(tmp_path):
    make_run(tmp_path, {1: 1, 2: np.nan})
    save(tmp_path / "model.safetensors", {"w": np.full(2, np.nan, "f4")})
    found = report("stats", tmp_path, status=1)
    assert found["first_bad"] == str(tmp_path / "step2")
    assert found["checkpoints"][-1]["path"] == str(tmp_path)


def test_a_file_beside_the_checkpoint_is_named(tmp_path):
    save(tmp_path / "model.safetensors", {"w": np.ones(2, "f4")})
    shutil.copy(corpus_case("pt_training")[0], tmp_path / "optimizer.pt")
    assert b"optimizer.pt is a checkpoint of its own" in run("stats", tmp_path).stderr


def test_no_checkpoint(tmp_path):
    assert str(tmp_path) in refusal("stats", tmp_path)
    assert "No such file" in refusal("stats", tmp_path / "absent")


def test_layers_fold_only_on_a_terminal(tmp_path):
    tensors = {f"layers.{i}.w": np.array([i], "f4") for i in range(5000)}
    path = save(tmp_path / "x", {**tensors, "odd\x1b[2J": np.array([np.nan], "f4")})
    piped = run("stats", path, status=1).stdout.decode()
    assert "layers.4999.w" in piped
    assert "\x1b" not in piped
    shown = on_terminal("stats", path)
    assert "\x1b[2J" not in shown
    row = next(line.split() for line in shown.splitlines() if "layers" in line)
    assert row == ["layers.{0..4999}.w", "F32", "0", "4999", "2499.5", "1443.38", "1", "0", "0"]


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_hole_is_refused(tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    metadata = dcp.save({"w": torch.ones(4)}, checkpoint_id=tmp_path, no_dist=True)
    metadata.state_dict_metadata["w"].size = torch.Size([5])
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert b"incomplete" in run("ls", tmp_path).stdout
    assert "tensor 'w'" in refusal("stats", tmp_path)
    assert "tensor 'w'" in refusal("diff", tmp_path, tmp_path)
