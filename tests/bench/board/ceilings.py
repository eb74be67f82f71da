"""The disk's ceilings: the best of a few settings, then a longer run of that one."""

import os
import subprocess
from pathlib import Path

from common import BUILD, MIB, files_under

SETTINGS = [(16, 4 * MIB), (64, MIB), (128, MIB // 4)]  # threads, and the size of a request


def busy_seconds(folder):
    """How long the folder's block device has had requests queued; None without one."""
    device = folder.stat().st_dev
    counts = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
    return int(counts.read_text().split()[9]) / 1000 if counts.exists() else None


def best_speed(verb, files, seconds):
    def speed(setting, seconds):
        command = [BUILD / "tests/bench/disk", verb, *map(str, (*setting, seconds)), *files]
        return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    # Storage often allows a burst, so the short runs only choose.
    return speed(max(SETTINGS, key=lambda setting: speed(setting, seconds / 5)), seconds)


def read_speed(folder, seconds):
    return best_speed("read", files_under(folder), seconds)


def write_speed(folder, seconds):
    path = folder / "ceiling"
    with path.open("wb") as f:
        os.posix_fallocate(f.fileno(), 0, int(seconds * 4e9))
    try:
        return best_speed("write", [path], seconds)
    finally:
        path.unlink()
