"""Reading, listing and slicing through a mount."""

import hashlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import common
import numpy as np

sys.path.remove(str(Path(__file__).resolve().parent))  # or this file would hide tests/mount
from mount.kit import MIB, filled, read_mapped, save, save_columns, status
from support import run

READERS = {
    "cat": (0.8, lambda path: ["cat", path]),
    "dd": (0.9, lambda path: ["dd", f"if={path}", "bs=1M", "iflag=direct", "status=none"]),
}


def make_cold(point, source):
    run("evict", point)
    common.make_cold(source)


def seconds_to_read(command, files):
    return sum(common.run_timed(command(file), subprocess.DEVNULL).seconds for file in files)


def read_whole(bench, point, source, matrix):
    tensor = point / "tensors/w"
    for name, (target, command) in READERS.items():
        ours, theirs = [], []
        for _ in range(bench.repeat):
            make_cold(point, source)
            theirs.append(seconds_to_read(command, common.files_under(source)))
            make_cold(point, source)
            ours.append(seconds_to_read(command, [tensor]))
        what = f"{name}, {source.name}"
        ratio = bench.record("cat", f"{what}: source", theirs)
        ratio /= bench.record("cat", f"{what}: mount", ours)
        bench.judge("cat", f"{what}: speed beside the source", ratio, at_least=target)
        with subprocess.Popen(command(tensor), stdout=subprocess.PIPE) as reader:
            digest = hashlib.file_digest(reader.stdout, "sha1").digest()
        assert digest == hashlib.sha1(matrix).digest()


def read_slices(bench, point, source, matrix):
    rows = MIB // matrix[0].nbytes

    def by_box(row):
        return subprocess.check_output(["cat", point / f"chunks/w/{row}:{row + rows}"])

    def by_mapped_box(row):
        return read_mapped(point / f"chunks/w/{row}:{row + rows}")

    def by_offset(row):
        offset = row * matrix[0].nbytes
        command = ["dd", f"if={point}/tensors/w", "bs=1M", "count=1", f"skip={offset}"]
        return subprocess.check_output([*command, "iflag=skip_bytes", "status=none"])

    for read in (by_box, by_mapped_box, by_offset):
        costs = []
        for row in (0, len(matrix) // 2 + 1):
            make_cold(point, source)
            before = status(point)["disk_bytes"]
            assert read(row) == matrix[row : row + rows].tobytes()
            costs.append(status(point)["disk_bytes"] - before)
        what = f"read for a 1 MiB slice, {read.__name__.replace('_', ' ')}"
        bench.judge("slice", what, max(costs) / MIB, at_most=2, unit="MiB")


def list_tensors(bench, count):
    """Returns the seconds that the first listing took."""
    names = [f"model.layers.{n // 100}.experts.{n % 100}.weight" for n in range(count)]
    source = save(bench.folder / f"{count}/model.safetensors", **dict.fromkeys(names, filled(0, 1)))
    point, first, ours, theirs = bench.folder / "mount", [], [], []
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        for name in names:
            Path(memory, name).write_bytes(bytes(4))
        for _ in range(bench.repeat):
            with common.mounted(source, point):
                for runs, folder in [(first, point), (ours, point), (theirs, Path(memory))]:
                    path = folder / "tensors" if folder == point else folder
                    timed = common.run_timed(["ls", "-l", path])
                    assert timed.output.count(b".weight\n") == count
                    runs.append(timed.seconds)
    ratio = bench.record("ls", f"ls -l of {count}: mount, cached", ours)
    ratio /= bench.record("ls", f"ls -l of {count}: tmpfs", theirs)
    bench.judge("ls", f"ls -l of {count}: time beside tmpfs", ratio, at_most=2)
    bench.record("ls", f"ls -l of {count}: mount, first", first)
    return statistics.median(first)


def main():
    with common.benchmark(__doc__) as bench:
        shape = (1024, 4096) if bench.tiny else (16384, 16384)
        matrix = np.random.default_rng(1).integers(1 << 31, size=shape, dtype=np.int32)
        whole = save(bench.folder / "whole/model.safetensors", w=matrix).parent
        for source in (whole, save_columns(bench.folder / "columns", "w", matrix, 8)):
            with common.mounted(source, bench.folder / "mount"):
                read_whole(bench, bench.folder / "mount", source, matrix)
                if source == whole:
                    read_slices(bench, bench.folder / "mount", source, matrix)
        count = 1000 if bench.tiny else 100_000
        tenth, full = list_tensors(bench, count // 10), list_tensors(bench, count)
        bench.judge("ls", "first listing, for ten times the tensors", full / tenth)


if __name__ == "__main__":
    main()
