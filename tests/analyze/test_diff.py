import argparse
import collections

import numpy as np
import pytest
from analyze.files import on_terminal, random_f4, report, save, spread_floats
from support import CASES, corpus_case, refusal, run


@pytest.fixture
def diff(tmp_path):
    """diff(a, b, *flags) compares two dicts of arrays, and returns the entries by name."""

    def compare(a, b, *flags, status):
        paths = save(tmp_path / "a", a), save(tmp_path / "b", b)
        found = report("diff", *paths, *flags, status=status)
        assert found["same"] == (status == 0)
        return {entry["name"]: entry for entry in found["entries"]}

    return compare


def verdicts(entries):
    return [(name, entry["verdict"]) for name, entry in entries.items()]


@pytest.mark.parametrize(
    "dtypes", ["f4 f4", "f2 f4", "f8 f2", "f8 f8", "c8 c8", "i1 i4", "i8 i2", "u1 u1"]
)
def test_distances_are_numpys(diff, dtypes):
    rng = np.random.default_rng(0)
    a, b = (
        (rng.uniform(0, 100, (701, 1003)) * (1 + 2j if dtype == "c8" else 1)).astype(dtype)
        for dtype in dtypes.split()
    )
    found = diff({"x": a}, {"x": b}, "--atol=3.3", "--rtol=0.137", status=1)["x"]
    a, b = a.astype("c16"), b.astype("c16")
    assert found["max_abs"] == pytest.approx(np.abs(a - b).max(), rel=1e-15)
    assert found["relative_l2"] == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(b), 1e-12)
    assert found["mismatches"] == np.sum(~np.isclose(a, b, rtol=0.137, atol=3.3))


def test_one_element_anywhere(diff):
    base = np.ones((515, 1027), "f2")
    places = [0, 31, 32, 1023, 1024, 256 * 1027 - 1, 256 * 1027, base.size - 1]
    changed = {str(place): base.copy() for place in places}
    for place in places:
        changed[str(place)].flat[place] = 3
    for entry in diff(changed, dict.fromkeys(changed, base), status=1).values():
        assert (entry["mismatches"], entry["max_abs"]) == (1, 2)
        assert entry["relative_l2"] == pytest.approx(2 / base.size**0.5, rel=1e-14)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.array([2**63 - 1], "i8"), np.array([2**63 - 2], "i8")),
        (np.array([2**64 - 1], "u8"), np.array([2**64 - 2], "u8")),
        (np.array([2**64 - 1], "u8"), np.array([-1], "i8")),
        (np.array([2**31 - 1], "i4"), np.array([2**31 - 2], "i4")),
        (np.array([255], "u1"), np.array([-1], "i1")),
        (np.array([5e-324]), np.array([0.0])),
        (np.array([1e-45], "f4"), np.array([0], "f4")),
        (np.array([1.7e308]), np.array([-1.7e308])),
        (np.array([0.1], "f4"), np.array([0.1])),
        (np.array([1 + 1j], "c8"), np.array([1 - 1j], "c8")),
        (np.array([complex(np.nan, 1)], "c8"), np.array([complex(np.nan, 2)], "c8")),
        (np.array([True]), np.array([False])),
        (np.array([1], "i4"), np.array([1], "f4")),
        (np.zeros((2, 3)), np.zeros((3, 2))),
        (np.zeros(()), np.zeros(1)),
        (np.zeros((0, 2)), np.zeros((0, 3))),
        (("F6_E2M3", (4,), np.zeros(3, "u1")), ("F6_E2M3", (4,), np.ones(3, "u1"))),
        (("F6_E2M3", (4,), np.ones(3, "u1")), ("F6_E3M2", (4,), np.ones(3, "u1"))),
    ],
)
def test_different_things_differ(diff, tmp_path, a, b):
    assert diff({"x": a}, {"x": b}, status=1)["x"]["verdict"] in ("numbers", "dtype", "shape")
    assert b"Different: 1 unequal" in run("diff", tmp_path / "a", tmp_path / "b", status=1).stdout
    assert verdicts(diff({"x": a}, {"x": a}, status=0)) == [("x", "equal")]


@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_nan_and_inf(diff, dtype):
    a = np.array([np.nan, np.inf, -np.inf, 0.0, 1], "f4")
    same = np.array([-np.nan, np.inf, -np.inf, -0.0, 1], dtype)
    assert verdicts(diff({"x": a}, {"x": same}, status=0)) == [("x", "equal")]
    other = np.array([1, -np.inf, np.nan, np.inf, 3], dtype)
    found = diff({"x": a}, {"x": other}, "--atol=1e300", "--rtol=1e300", status=1)["x"]
    assert (found["mismatches"], found["unmeasured"], found["max_abs"]) == (4, 4, 2)


@pytest.mark.parametrize("shape", [(1000, 1202), (1000, 1201)])
def test_f4_by_value(diff, shape):
    tensor, values = random_f4(shape)
    diff({"x": tensor}, {"x": values.astype("f2")}, status=0)
    values[-1, -1] += 0.25
    assert diff({"x": values}, {"x": tensor}, status=1)["x"]["max_abs"] == 0.25


def test_worst_first(diff):
    one = np.ones(4, "f4")
    a = {"equal": one, "close": one + 0.001, "a": one, "near": one + 1, "far": one + 5}
    a |= {"nan": one * np.nan, "shape": one[:2]}
    b = {name: one for name in [*a, "b"] if name != "a"}
    assert verdicts(diff(a, b, "--atol=0.01", status=1)) == [
        *[("shape", "shape"), ("nan", "numbers"), ("far", "numbers"), ("near", "numbers")],
        *[("a", "only_a"), ("b", "only_b"), ("close", "close"), ("equal", "equal")],
    ]


def test_tolerance_is_relative_to_b(diff):
    small, large = {"x": np.array([1.0])}, {"x": np.array([2.0])}
    assert diff(small, large, "--rtol=0.5", status=0)["x"]["verdict"] == "close"
    diff(large, small, "--rtol=0.5", status=1)


def test_each_side_has_its_own_names(diff):
    a = {"model.w": np.ones(2), "optimizer.w": np.zeros(2)}
    b = {"module.w": np.ones(2)}
    assert len(diff(a, b, status=1)) == 3
    flags = "--select-a=model.*", "--strip-a=model.", "--strip-b=module."
    assert verdicts(diff(a, b, *flags, status=0)) == [("w", "equal")]
    diff(b, a, "--exclude-b=optimizer.*", "--strip-b=model.", "--strip-a=module.", status=0)


@pytest.mark.parametrize("value", ["-1", "nan", "inf", "", "1x"])
def test_bad_tolerance(value):
    assert "atol" in refusal("diff", "a", "b", f"--atol={value}")


def test_layers_fold_on_a_terminal(tmp_path):
    a, b = ({f"h.{i}.w": np.array([1.0 + i * k]) for i in range(50)} for k in (1, 0))
    shown = on_terminal("diff", save(tmp_path / "a", a), save(tmp_path / "b", b))
    assert shown.splitlines()[1].split() == ["h.{1..49}.w", "49", "49", "49", "of", "49"]


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_equals_its_pack(tmp_path, case):
    path, expected = corpus_case(case)
    run("pack", path, tmp_path / "x.pack")
    entries = report("diff", path, tmp_path / "x.pack")["entries"]
    assert {entry["verdict"] for entry in entries} == {"equal"}
    assert len(entries) >= len(expected["tensors"])


def test_across_shardings(tmp_path):
    values = np.random.default_rng(0).normal(size=(1001, 903)).astype("f4")
    run("pack", save(tmp_path / "a", {"x": values}), tmp_path / "a.pack", "--ways=7", "--split=x=1")
    values[500, 902] += 1
    run("pack", save(tmp_path / "b", {"x": values}), tmp_path / "b.pack", "--ways=3", "--split=x=0")
    run("diff", tmp_path / "a", tmp_path / "a.pack")
    (entry,) = report("diff", tmp_path / "a.pack", tmp_path / "b.pack", status=1)["entries"]
    assert entry["mismatches"] == 1


@pytest.mark.torch
def test_across_strides(tmp_path):
    import torch

    values = torch.randn(1500, 1100, generator=torch.manual_seed(0)).bfloat16()
    torch.save({"x": values.T}, tmp_path / "a.pt")
    dense = values.T.contiguous().float()
    dense[1099, 700] += 1
    torch.save({"x": dense}, tmp_path / "b.pt")
    (entry,) = report("diff", tmp_path / "a.pt", tmp_path / "b.pt", status=1)["entries"]
    assert entry["mismatches"] == 1


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("form", ["torch", "dcp"])
def test_values(tmp_path, form):
    import torch
    import torch.distributed.checkpoint as dcp

    def state(k):
        return {
            "same": (1, 2.5, "x"),
            "same_array": np.arange(3),
            "step": 2**70 + k,
            "rate": 0.1 + k * 2e-17,
            "text": "x" * 100_000 + str(k),
            "bytes": b"x" * 100_000 + bytes([k]),
            "array": np.arange(100_000) + np.eye(1, 100_000, 50_000)[0] * k,
            "set": {k},
            "object": collections.deque([k]),
            "hidden": collections.deque([torch.tensor([k])]),
            "kind": torch.ones(()) if k else 1.0,
        }

    for k in (0, 1):
        if form == "dcp":
            dcp.save(state(k), checkpoint_id=tmp_path / str(k), no_dist=True)
        else:
            torch.save(state(k), tmp_path / str(k))
    entries = report("diff", tmp_path / "0", tmp_path / "1", status=1)["entries"]
    different = {entry["name"].split(".")[0] for entry in entries if entry["verdict"] != "equal"}
    assert different == set(state(0)) - {"same", "same_array"}


@pytest.mark.torch
def test_weights_inside_an_object_are_not_called_the_same(tmp_path):
    import torch

    for name in "ab":
        hidden = argparse.Namespace(w=torch.rand(3))
        torch.save({"w": torch.ones(2), "args": hidden, "note": '"<tensor(...'}, tmp_path / name)
    assert "value 'args'" in refusal("diff", tmp_path / "a", tmp_path / "b")
    run("diff", tmp_path / "a", tmp_path / "b", "--exclude=args")


@pytest.mark.parametrize("dtype", ["BF16", "F32"])
@pytest.mark.parametrize("tolerance", [0, 0.25])
def test_dtypes_measured_in_place(diff, dtype, tolerance):
    tensor, a = spread_floats(dtype, seed=1)
    other, b = spread_floats(dtype, seed=2, like=tensor)
    flags = f"--atol={tolerance}", f"--rtol={tolerance}"
    found = diff({"x": tensor}, {"x": other}, *flags, status=1)["x"]
    close = np.isclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert found["mismatches"] == np.sum(~close)
    finite = np.isfinite(a) & np.isfinite(b)
    a, b = a[finite], b[finite]
    assert found["max_abs"] == np.abs(a - b).max()
    assert found["relative_l2"] == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(b), 1e-14)
