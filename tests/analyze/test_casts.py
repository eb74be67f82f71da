"""Casts, widenings, negation and conjugation give what PyTorch gives."""

import numpy as np
import pytest
from support import run

pytestmark = pytest.mark.torch
FLOATS = ["float16", "bfloat16", "float32", "float64"]


def hard_values(name):
    """Every 16-bit value; for wider types, every tie of the narrower ones and its neighbours."""
    import torch

    high = np.arange(1 << 16, dtype=np.uint32)
    if name in ("float16", "bfloat16"):
        return torch.from_numpy(high.astype(np.int16)).view(getattr(torch, name))
    ties = np.arange(0, 1 << 16, 1 << 12, dtype=np.uint32)
    low = np.concatenate([ties, ties + 1, (ties - 1) & 0xFFFF])
    singles = torch.from_numpy((high[:, None] << 16 | low).view(np.float32).ravel())
    if name == "float32":
        return singles
    exact = singles[::5].double().view(torch.int64)
    near = [exact + step for step in (0, 1, -1, 1 << 28, (1 << 28) + 1, (1 << 28) - 1)]
    noise = np.random.default_rng(0).integers(-(2**63), 2**63, 1 << 18)
    subnormal_ties = (torch.arange(1000).double() * 2.0**-150).view(torch.int64)
    return torch.cat([*near, subnormal_ties, torch.from_numpy(noise)]).view(torch.float64)


def assert_same_bits(data, expected):
    """PyTorch's own NaNs differ in their bits from one of its kernels to the next."""
    import torch

    found = torch.frombuffer(bytearray(data), dtype=expected.dtype)
    bits = getattr(torch, f"int{8 * expected.element_size()}")
    nans = expected.isnan()
    assert torch.equal(found.isnan(), nans)
    assert torch.equal(found.view(bits)[~nans], expected.view(bits)[~nans])


@pytest.mark.parametrize("stored", FLOATS)
def test_casts(tmp_path, stored):
    import torch
    from safetensors.torch import save_file

    values = hard_values(stored)
    save_file({"x": values}, tmp_path / "x")
    for wanted in FLOATS:
        data = run("cat", tmp_path / "x", "x", "--dtype", wanted).stdout
        assert_same_bits(data, values.to(getattr(torch, wanted)))


def test_every_float8_value_widens(tmp_path, mount):
    import torch

    kinds = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu", "e5m3fnu"]
    codes = torch.arange(256, dtype=torch.uint8)
    tensors = {kind: codes.clone().view(getattr(torch, f"float8_{kind}")) for kind in kinds}
    torch.save(tensors, tmp_path / "x.pt")
    point = mount(tmp_path / "x.pt")
    for kind, tensor in tensors.items():
        assert_same_bits(np.load(point / "npy" / f"{kind}.npy").tobytes(), tensor.float())


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "name",
    ["uint8", "int8", "int16", "int32", "int64", *FLOATS, "complex32", "complex64", "complex128"],
)
def test_negation_and_conjugation(tmp_path, name):
    import torch

    dtype = getattr(torch, name)
    noise = np.random.default_rng(1).integers(0, 256, 16 * 1001, np.uint8)
    noise[:48] = [0] * 16 + [0] * 15 + [128] + [255] * 16
    stored = torch.from_numpy(noise).view(dtype)
    views = {"neg": torch._neg_view(stored), "conj": stored.conj()}
    if name != "complex32":  # which PyTorch cannot resolve
        views["both"] = torch._neg_view(stored.conj())
    torch.save(views, tmp_path / "x.pt")
    for key, view in views.items():
        data = run("cat", tmp_path / "x.pt", key).stdout
        expected = view.resolve_conj().resolve_neg()
        if not dtype.is_complex:
            assert_same_bits(data, expected)
            continue
        # By value: the sign that PyTorch gives a complex zero depends on the tensor's strides.
        found = torch.view_as_real(torch.frombuffer(bytearray(data), dtype=dtype))
        np.testing.assert_array_equal(found, torch.view_as_real(expected))
