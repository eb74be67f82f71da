"""What the benchmarks share: options, timing, peak memory, the page cache and result lines.

A benchmark is a script in this folder that scoreboard.py runs, and that also runs alone:

    with common.benchmark(__doc__) as bench:
        ours = [common.run_timed([common.CKPTFS, "ls", path]) for _ in range(bench.repeat)]
        seconds = bench.record("open", "ckptfs", ours)
        bench.judge("open", "speed beside read_metadata", theirs / seconds, at_least=10)
"""

import argparse
import contextlib
import dataclasses
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))
from support import BUILD, CKPTFS, HAS_PASSTHROUGH, ROOT, mounted

sys.path.insert(0, str(BUILD / "python"))  # the Python package, as built

__all__ = ["BUILD", "CKPTFS", "ROOT", "mounted"]

CAN_PASS_THROUGH = HAS_PASSTHROUGH and os.geteuid() == 0

MIB = 1 << 20


@dataclasses.dataclass
class Timed:
    seconds: float
    peak_bytes: int  # resident memory: a command's whole peak, or what a call added
    disk_bytes: int
    output: object = None  # a command's standard output, or a call's result


# Linux starts a child's peak memory at its parent's, so a small process has to be the parent.
LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
seconds = time.perf_counter() - start
os.write(int(sys.argv[1]), f"{seconds} {usage.ru_maxrss} {usage.ru_inblock}".encode())
sys.exit(os.waitstatus_to_exitcode(status))
"""


def run_timed(command, stdout=subprocess.PIPE, status=0, **options):
    """Times a command, which must exit with `status`."""
    with tempfile.TemporaryFile() as figures:
        fd = figures.fileno()
        launch = [sys.executable, "-S", "-c", LAUNCHER, str(fd), *map(str, command)]
        done = subprocess.run(launch, stdout=stdout, pass_fds=[fd], check=False, **options)
        if done.returncode != status:
            raise subprocess.CalledProcessError(done.returncode, command)
        seconds, peak_kib, sectors = os.pread(fd, 100, 0).split()
    return Timed(float(seconds), int(peak_kib) << 10, int(sectors) * 512, done.stdout)


def proc_field(name, key, pid="self"):
    """The number on one line of a file such as /proc/self/status."""
    lines = Path(f"/proc/{pid}/{name}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def call_timed(function):
    """Times a call in this process."""
    with contextlib.suppress(FileNotFoundError):  # an earlier peak then counts against the call
        Path("/proc/self/clear_refs").write_text("5")
    resident = proc_field("status", "VmRSS")
    sectors = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    start = time.perf_counter()
    output = function()
    seconds = time.perf_counter() - start
    sectors = resource.getrusage(resource.RUSAGE_SELF).ru_inblock - sectors
    added = max(proc_field("status", "VmHWM") - resident, 0)
    return Timed(seconds, added << 10, sectors * 512, output)


def files_under(path):
    path = Path(path)
    return sorted(p for p in path.rglob("*") if p.is_file()) if path.is_dir() else [path]


def size_of(path):
    return sum(file.stat().st_size for file in files_under(path))


def make_cold(path):
    """Takes a file, or a folder's files, out of the page cache."""

    def drop(file):
        with file.open("rb") as f:
            os.fdatasync(f.fileno())
            os.posix_fadvise(f.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(drop, files_under(path)))


def make_warm(path):
    """Puts a file, or a folder's files, in the page cache."""
    step = 256 * MIB

    def read(piece):
        file, start = piece
        scratch = bytearray(4 * MIB)
        with file.open("rb", buffering=0) as f:
            f.seek(start)
            while f.tell() < start + step and f.readinto(scratch):
                pass

    pieces = [(f, at) for f in files_under(path) for at in range(0, f.stat().st_size, step)]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(read, pieces))


class Results:
    """Appends JSON lines to a file, if there is one, and prints each in short."""

    def __init__(self, path):
        self.path = path

    def write(self, kind, **fields):
        if self.path:
            with open(self.path, "a") as f:
                print(json.dumps({"kind": kind, **fields}), file=f)

    def record(self, row, who, runs, **extra):
        """Notes one contender's runs, each a Timed or seconds, and returns the median time."""
        times = [getattr(run, "seconds", run) for run in runs]
        seconds = statistics.median(times)
        if isinstance(runs[0], Timed):
            extra.setdefault("peak_bytes", max(run.peak_bytes for run in runs))
            extra.setdefault("disk_bytes", max(run.disk_bytes for run in runs))
        self.write("time", row=row, who=who, seconds=seconds, runs=times, **extra)
        print(f"{row:21} {who:44} {seconds:8.3f} s  {describe(extra)}", flush=True)
        return seconds

    def failed(self, row, who, reason):
        self.write("failure", row=row, who=who, reason=reason)
        print(f"{row:21} {who:44} FAILED: {reason}", flush=True)

    def judge(self, row, what, value, *, at_least=None, at_most=None, unit="x"):
        """Notes a figure beside its target. Without a target it is only reported."""
        verdict = make_verdict(row, what, value, at_least=at_least, at_most=at_most, unit=unit)
        self.write("verdict", **verdict)
        print("{:21} {:44} {:>10}  {} {}".format(*verdict_cells(verdict)), flush=True)


def make_verdict(row, what, value, *, at_least=None, at_most=None, unit="x"):
    met, target = None, ""
    if at_least is not None:
        met, target = value >= at_least, f"at least {with_unit(at_least, unit)}"
    elif at_most is not None:
        met, target = value <= at_most, f"at most {with_unit(at_most, unit)}"
    return {"row": row, "what": what, "value": value, "unit": unit, "target": target, "met": met}


def with_unit(value, unit):
    number = f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return number + unit if unit in ("x", "%") else f"{number} {unit}"


def verdict_cells(verdict):
    outcome = {True: "met", False: "MISSED", None: ""}[verdict["met"]]
    figure = with_unit(verdict["value"], verdict["unit"])
    return verdict["row"], verdict["what"], figure, verdict["target"], outcome


def describe(fields):
    def one(key, value):
        if key.endswith("_bytes"):
            return f"{key.removesuffix('_bytes')} {value / MIB:.0f} MiB"
        return f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {value}"

    return ", ".join(one(key, value) for key, value in fields.items())


def common_options(description):
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter)
    parser.add_argument("--dir", default="/var/tmp", help="a folder on the disk to measure")
    parser.add_argument("--out", help="append the results to this file, as JSON lines")
    parser.add_argument("--repeat", type=int, default=3, help="runs for each median")
    parser.add_argument("--layers", type=int, default=32, help="of Llama; others shrink in step")
    parser.add_argument("--tiny", action="store_true", help="rehearse in seconds on tiny inputs")
    return parser


def depth(args):
    return 2 if args.tiny else args.layers


class Bench(Results):
    def __init__(self, args, folder):
        super().__init__(args.out)
        self.folder, self.repeat, self.tiny = folder, args.repeat, args.tiny
        self.layers = depth(args)


@contextlib.contextmanager
def benchmark(description):
    """Parses the command line and yields a Bench whose `folder` is removed afterwards."""
    args = common_options(description).parse_args()
    with tempfile.TemporaryDirectory(prefix="ckptfs-bench-", dir=args.dir) as folder:
        yield Bench(args, Path(folder).resolve())
