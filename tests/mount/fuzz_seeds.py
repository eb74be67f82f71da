"""Usage: fuzz_seeds.py DIR. Writes valid inputs for fuzz_ioctl.c to start from."""

import struct
import sys
from pathlib import Path


def add(tensor, start, size, strides=(), dtype=b""):
    numbers = [n for part in (start, size, strides) for n in [*part, *[0] * (16 - len(part))]]
    return struct.pack("QII88xII16s48q", 0, 1, 0, tensor, bool(strides), dtype, *numbers)


SEEDS = [
    add(0, [1, 2, 0], [3, 4, 3]),
    add(0, [0, 0, 1], [5, 7, 2], [4, 40, 20], b"BF16"),
    add(1, [3], [40], [8], b"F32"),
    add(2, [1, 2], [2, 4], [9, 1]),
    add(3, [], []),
    add(4, [0, 4], [2, 4], [7, 3]),
    struct.pack("88xQQI", 1, 7, 1),
]
for number, seed in enumerate(SEEDS):
    Path(sys.argv[1], str(number)).write_bytes(seed)
