"""Checkpoints made from NumPy arrays, and the commands' JSON."""

import contextlib
import json
import os
import struct
import subprocess

import numpy as np
from support import CKPTFS, run

NUMPY_DTYPES = {
    "BOOL": "?",
    **{f"U{8 * size}": f"u{size}" for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": f"i{size}" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"f{size}" for size in (2, 4, 8)},
    "C64": "c8",
}
F4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def save(path, tensors):
    """Writes a safetensors file. A tensor is an array, or (dtype, shape, array of its bytes)."""
    names = {np.dtype(code): name for name, code in NUMPY_DTYPES.items()}
    header, parts, end = {}, [], 0
    for name, tensor in tensors.items():
        plain = not isinstance(tensor, tuple)
        dtype, shape, data = (names[tensor.dtype], tensor.shape, tensor) if plain else tensor
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + data.nbytes]}
        parts.append(data.tobytes())
        end += data.nbytes
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join([struct.pack("<Q", len(text)), text, *parts]))
    return path


def random_f4(shape):
    """A tensor for save(), and its values."""
    codes = np.random.default_rng(4).integers(0, 16, np.prod(shape), np.uint8)
    return ("F4", shape, codes[::2] | codes[1::2] << 4), F4_VALUES[codes].reshape(shape)


def spread_floats(dtype, seed, scale=1, like=None):
    """A BF16 or F32 tensor of many magnitudes, with zeros, a NaN and an Inf, and its values.

    Every third value is that of the tensor `like`.
    """
    rng, count = np.random.default_rng(seed), 200_003
    values = (rng.normal(size=count) * 10 ** rng.uniform(-4, 4, count) * scale).astype("f4")
    values[rng.integers(count, size=100)] = 0
    values[[40_000 * seed, 40_001 * seed]] = np.nan, np.inf
    shift = 16 if dtype == "BF16" else 0
    bits = (values.view("u4") >> shift).astype("u2" if shift else "u4")
    if like:
        bits[::3] = like[2][::3]
    return (dtype, (count,), bits), (bits.astype("u4") << shift).view("f4").astype("f8")


def report(*args, status=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(run(*args, "--json", status=status).stdout, parse_constant=refuse)


def on_terminal(*args):
    """What the command prints on a terminal."""
    leader, follower = os.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    text = b""
    with subprocess.Popen([CKPTFS, *args], stdout=follower, env=environment):
        os.close(follower)
        with open(leader, "rb", 0) as terminal, contextlib.suppress(OSError):
            while part := terminal.read(4096):
                text += part
    return text.decode()
