"""`ckptfs bench` beside fio, the defaults beside tuned settings, and storage with added latency.

Needs fio in PATH. With a GPU, reads are tuned into its memory too.
"""

import contextlib
import json
import os
import shutil
import statistics
import subprocess

import common
from common import BUILD, CKPTFS, MIB, ROOT
from support import run, wait_until

DELAY_US = 2000


def measure(path, *flags):
    return json.loads(run("bench", path, "--json", *flags).stdout)


def one_pass(path, *flags):
    (result,) = measure(path, "--loops=1", *flags)["results"]
    return result


def fio(file, size, like):
    """Seconds for fio to do what a result of ours did, sync included."""
    threads, block = like["threads"], like["block_size"]
    if like["test"] == "write":
        file.unlink(missing_ok=True)
    engine = "io_uring" if "io_uring" in like["way"] else "psync"
    options = (
        f"name=x filename={file} rw={like['test']} bs={block} numjobs={threads} direct=1 "
        f"ioengine={engine} iodepth={like['queue_depth']} size={size // threads} "
        f"offset_increment={size // threads} filesize={size} end_fsync=1 thread group_reporting "
        "output-format=json"
    )
    text = subprocess.check_output(["fio", *(f"--{option}" for option in options.split())])
    job = json.loads(text[text.index(b"{") :])["jobs"][0][like["test"]]
    assert job["io_bytes"] == size
    return job["runtime"] / 1000


def beside_fio(bench, file, size):
    cases = {
        "write": [bench.folder, "--write"],
        "read": [file],
        "read, single 128K": [file, "--block_size=128K", "--queue_depth=1"],
    }
    for name, arguments in cases.items():
        ours, theirs = [], []
        for _ in range(bench.repeat):
            result = one_pass(*arguments, f"--size={size}")
            ours.append(result["seconds"])
            theirs.append(fio(file, size, result))
        seconds = bench.record("fio", f"ckptfs bench, {name}", ours, gb_s=rate(size, ours))
        peer = bench.record("fio", f"fio, {name}", theirs, gb_s=rate(size, theirs))
        bench.judge("fio", f"{name}, beside fio", 100 * peer / seconds, unit="%")


def rate(size, times):
    return size / statistics.median(times) / 1e9


def beside_tuned(bench, file, size, device):
    """Measures the search's winner afresh, in turn with the defaults."""
    common_flags = f"--size={size}", f"--device={device}"
    budget = 1 if bench.tiny else 8
    tuning = measure(file, *common_flags, "--tune", f"--budget={budget}")["tuning"]
    contenders = {
        tuning["options"]: [f"--{option}" for option in tuning["options"].split(",")],
        "defaults, io=direct as in a mount": [],
        "defaults, io=auto without a mount": ["--io=auto"],
    }
    times = {name: [] for name in contenders}
    for _ in range(bench.repeat):
        for name, flags in contenders.items():
            times[name].append(one_pass(file, *common_flags, *flags)["seconds"])
    tuned, direct, auto = (
        bench.record(
            "tuning", f"{device}: {name}", runs, gb_s=rate(size, runs), limit=tuning["limit"]
        )
        for name, runs in times.items()
    )
    for name, seconds in ("in a mount", direct), ("without a mount", auto):
        share = 100 * tuned / seconds
        bench.judge("tuning", f"{device}: defaults {name}, beside tuned", share, unit="%")


@contextlib.contextmanager
def slow_view(folder, delay_us, point):
    point.mkdir(exist_ok=True)
    command = [BUILD / "tests" / "bench" / "slowfs", folder, str(delay_us), point]
    with subprocess.Popen(command) as daemon:
        try:
            wait_until(lambda: daemon.poll() is not None or os.path.ismount(point))
            assert daemon.poll() is None
            yield point
        finally:
            daemon.terminate()


def with_and_without_delay(bench, name, folder, seconds_in):
    times = {0: [], DELAY_US: []}
    for _ in range(bench.repeat):
        for delay, runs in times.items():
            with slow_view(folder, delay, bench.folder / "slow") as point:
                runs.append(seconds_in(point))
    return [
        bench.record("latency", f"{name}, {us} us a request", runs) for us, runs in times.items()
    ]


def slow_storage(bench, file, size):
    common.make_warm(file)
    for io in ("direct", "auto"):

        def read(point, io=io):
            return one_pass(point / file.name, f"--io={io}", f"--size={size}")["seconds"]

        quick, slow = with_and_without_delay(bench, f"io={io}", file.parent, read)
        share = 100 * quick / slow
        bench.judge("latency", f"io={io}, delayed beside undelayed", share, unit="%")
    with slow_view(file.parent, 0, bench.folder / "slow") as point:
        one_pass(point / file.name, "--size=64M", "--validate")


def slow_checkpoint(bench):
    """Waits are the added time in units of the delay: one for each chunk would be too many."""
    folder = ROOT / "tests" / "corpus" / "dcp_fsdp2_adam" / "ckpt"
    tensors = json.loads(run("ls", folder, "--json").stdout)["tensors"]
    chunks = sum(len(tensor["chunks"]) for tensor in tensors.values())
    for name, *flags in ["ls"], ["load", "--device=cpu"], ["load", "--device=cpu", "--io=direct"]:

        def command(point, name=name, flags=flags):
            return common.run_timed([CKPTFS, name, point, *flags]).seconds

        label = " ".join([name, *flags[1:]])
        quick, slow = with_and_without_delay(bench, f"DCP {label}", folder, command)
        waits = (slow - quick) / (DELAY_US / 1e6)
        bench.judge("latency", f"{label}, {chunks} chunks", waits, unit="waits")


def main():
    with common.benchmark(__doc__) as bench:
        file, size = bench.folder / "file", (64 if bench.tiny else 1024) * MIB
        beside_fio(bench, file, size)
        for device in ["cpu", "cuda:0"] if shutil.which("nvidia-smi") else ["cpu"]:
            beside_tuned(bench, file, size, device)
        slow_storage(bench, file, size // 2)
        slow_checkpoint(bench)


if __name__ == "__main__":
    main()
