"""What a pack costs and saves without a GPU: writing, checking, decoding, tiling and opening.

`verify` reads into the engine's slots and copies nothing out, which is the host's whole share of a
load onto a GPU. Safetensors has no checksums, so the difference is the cost of the pack's.
"""

import json
import os
import struct

import common
import numpy as np
from common import CKPTFS, MIB, make_cold, make_warm, run_timed, size_of
from board.ceilings import write_speed

SHAPE = (4096, 4096)
TENSOR_BYTES = 32 * MIB
SPLIT = ["--ways=4", "--split=*[02468]=0", "--split=*=1"]


def write_model(path, count, data):
    """Without data, the file is sparse."""
    header = {
        f"w{n}": {
            "dtype": "BF16",
            "shape": SHAPE,
            "data_offsets": [n * TENSOR_BYTES, (n + 1) * TENSOR_BYTES],
        }
        for n in range(count)
    }
    text = json.dumps(header).encode().ljust(65536 - 8)
    with path.open("wb") as f:
        f.write(struct.pack("<Q", len(text)) + text)
        for n in range(count if data is not None else 0):
            f.write(np.roll(data, n))
        f.truncate(65536 + count * TENSOR_BYTES)
        os.fsync(f.fileno())
    return path


def compare(bench, row, commands, before=lambda name: None):
    """Runs the commands in turn, and returns their median times."""
    runs = {name: [] for name in commands}
    for _ in range(bench.repeat):
        for name, command in commands.items():
            before(name)
            runs[name].append(run_timed(command))
    return {name: bench.record(row, name, timed) for name, timed in runs.items()}


def writing(bench, files):
    source = files["safetensors"]
    size, ceiling = size_of(source), write_speed(bench.folder, 0.02 if bench.tiny else 0.5)
    commands = {
        "pack": [CKPTFS, "pack", source, files["pack"]],
        "compressed": [CKPTFS, "pack", source, files["compressed"], "--compress"],
    }
    make_warm(source)
    took = compare(bench, "pack-write", commands, lambda name: files[name].unlink(missing_ok=True))
    share = 100 * size / took["pack"] / ceiling
    bench.judge("pack-write", "share of the disk's write ceiling", share, unit="%")
    bench.judge("pack-write", "compressed size", size_of(files["compressed"]) / size)


def reading(bench, files):
    verify = {name: [CKPTFS, "verify", path] for name, path in files.items()}
    for path in files.values():
        run_timed([CKPTFS, "diff", files["safetensors"], path])
        make_cold(path)  # so that all enter the page cache the same way
        make_warm(path)
    took = compare(bench, "pack-verify", verify)
    cost = 100 * (took["pack"] / took["safetensors"] - 1)
    bench.judge("pack-verify", "cost of checksums, warm", cost, unit="%")
    added = 1000 * (took["pack"] - took["safetensors"]) * 1e9 / size_of(files["pack"])
    bench.judge("pack-verify", "time that checksums add to each GB", added, unit="ms")
    bench.judge("pack-verify", "time compressed, warm", took["compressed"] / took["pack"])
    load = {name: [CKPTFS, "load", path, "--device=cpu"] for name, path in files.items()}
    took = compare(bench, "pack-load", load)
    cost = 100 * (took["pack"] / took["safetensors"] - 1)
    bench.judge("pack-load", "cost of checksums, warm, into host memory", cost, unit="%")
    speed = took["pack"] / took["compressed"]
    bench.judge("pack-load", "speed of a compressed pack beside a plain one", speed, at_least=0.85)


def tiling(bench, source):
    tiled = bench.folder / "tiled.pack"
    run_timed([CKPTFS, "pack", source, tiled, *SPLIT])
    make_cold(tiled)
    rank = run_timed([CKPTFS, "load", tiled, "--device=cpu", "--io=direct", "--rank=1", *SPLIT])
    share = 100 * rank.disk_bytes / size_of(tiled)
    bench.judge("pack-tiles", "share that one of four ranks reads", share, unit="%")
    tiled.unlink()


def opening(bench):
    """Zeros compress to almost nothing, and leave an index as large as a real model's."""
    source = write_model(bench.folder / "sparse.safetensors", 2 if bench.tiny else 480, None)
    pack = bench.folder / "sparse.pack"
    run_timed([CKPTFS, "pack", source, pack, "--compress", "--io=direct"])
    make_warm(pack)
    listings = {"safetensors": [CKPTFS, "ls", source], "pack": [CKPTFS, "ls", pack]}
    took = compare(bench, "pack-open", listings)
    added = 1000 * (took["pack"] - took["safetensors"])
    bench.judge("pack-open", "time that the index of 16 GB adds", added, unit="ms")


def main():
    with common.benchmark(__doc__) as bench:
        values = np.random.default_rng(0).normal(0, 0.02, SHAPE).astype(np.float32)
        data = (values.view(np.uint32) >> 16).astype(np.uint16)
        source = write_model(bench.folder / "model.safetensors", 2 if bench.tiny else 40, data)
        files = {"safetensors": source}
        files |= {name: bench.folder / f"{name}.pack" for name in ("pack", "compressed")}
        writing(bench, files)
        reading(bench, files)
        tiling(bench, source)
        opening(bench)


if __name__ == "__main__":
    main()
