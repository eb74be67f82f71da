"""Steps of a made-up training run, as bit patterns in NumPy arrays."""

import math

import numpy as np
from pack import spec_reader
from pack.helpers import write_safetensors

# Zeros of both signs, infinities, NaNs with payloads and the ends of the integers, in any width.
SPECIAL = np.array(
    [0, 1 << 63, 0x7FF << 52, 0x7F80 << 48, 0x7FC1 << 48, 2**64 - 1, 2**63 - 1], "u8"
)


def new_tensor(random, dtype, shape):
    """(dtype, shape, words), with floats that are spread like weights."""
    size = math.prod(shape) * spec_reader.bits_of(dtype) // 8
    if dtype in ("BF16", "F32"):
        bits = random.normal(0, 0.02, math.prod(shape)).astype("f4").view("u4")
        return dtype, shape, bits if dtype == "F32" else (bits >> 16).astype("u2")
    width = min(max(spec_reader.bits_of(dtype) // 8, 1), 8)
    return dtype, shape, np.frombuffer(random.bytes(size), f"u{width}")


def stepped(random, words, share=0.02):
    """Nine in ten of the changes are by one unit. The others are small, anything, or special."""
    after = words.copy().reshape(-1)
    at = np.flatnonzero(random.random(after.size) < share)
    kind = random.random(at.size)
    steps = np.where(kind < 0.9, random.choice([-1, 1], at.size), random.integers(-99, 99, at.size))
    after[at] += steps.astype(after.dtype)
    wild, special = at[kind > 0.98], at[kind > 0.99]
    after[wild] = np.frombuffer(random.bytes(wild.size * after.itemsize), after.dtype)
    after[special] = random.choice(SPECIAL, special.size) >> np.uint64(64 - 8 * after.itemsize)
    return after.reshape(words.shape)


def next_step(random, tensors, share=0.02):
    return {name: (*it[:2], stepped(random, it[2], share)) for name, it in tensors.items()}


def as_bytes(tensors):
    """As spec_reader.read() gives them."""
    return {name: (*it[:2], it[2].tobytes()) for name, it in tensors.items()}


def write_step(path, tensors):
    return write_safetensors(path, as_bytes(tensors))
