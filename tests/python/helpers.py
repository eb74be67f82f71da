"""What the package's tests share. CKPTFS_TEST_DEVICE=cuda runs them on a GPU."""

import os
import subprocess
import sys

DEVICE = os.environ.get("CKPTFS_TEST_DEVICE", "cpu")


def raw(tensor):
    """A PyTorch tensor's values as row-major bytes."""
    import torch

    resolved = tensor.detach().resolve_conj().resolve_neg()
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(resolved)
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same(got, want, where="the root"):
    """Nested state must agree in structure, in types and in every bit."""
    import torch

    if isinstance(want, torch.Tensor):
        got, want = (it.to_local() if hasattr(it, "to_local") else it for it in (got, want))
        assert (got.dtype, got.shape) == (want.dtype, want.shape), where
        assert raw(got) == raw(want), where
    elif isinstance(want, dict):
        assert got.keys() == want.keys(), where
        for key in want:
            assert_same(got[key], want[key], key)
    elif isinstance(want, list | tuple):
        assert (type(got), len(got)) == (type(want), len(want)), where
        for pair in zip(got, want, strict=True):
            assert_same(*pair, where)
    else:
        assert (type(got), repr(got)) == (type(want), repr(want)), where


def python(*args, **options):
    """Runs Python, requires success, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, timeout=500, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
