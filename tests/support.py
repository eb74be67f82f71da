"""What the tests in Python share: the build under test, the corpus, and running the command."""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
import time
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("CKPTFS_BUILD", ROOT / "build" / "default")).resolve()
CKPTFS = BUILD / "ckptfs"
CORPUS = ROOT / "tests" / "corpus"
CASES = sorted(path.parent.name for path in CORPUS.glob("*/expected.json"))
HAS_PASSTHROUGH = [*map(int, re.findall(r"\d+", os.uname().release))] >= [6, 9]


def corpus_case(name):
    """The path to open, and what a reader must find there."""
    expected = json.loads((CORPUS / name / "expected.json").read_text())
    return CORPUS / name / expected["open"], expected


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def run(*args, status=0, **options):
    """Runs ckptfs, requires the exit status, and returns the result with its output as bytes."""
    done = subprocess.run(
        [CKPTFS, *map(str, args)], capture_output=True, timeout=300, check=False, **options
    )
    assert done.returncode == status, done.stderr.decode(errors="replace")
    return done


def refusal(*args, **options):
    """Runs ckptfs, requires it to refuse, and returns its message."""
    return run(*args, status=2, **options).stderr.decode()


def peak_memory(*args):
    """Runs ckptfs from a small process, since a child's peak includes its parent's."""
    script = (
        "import resource, subprocess, sys\n"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10)"
    )
    return int(subprocess.check_output([sys.executable, "-c", script, CKPTFS, *map(str, args)]))


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


@contextlib.contextmanager
def mounted(source, point, *options, **popen):
    """Mounts `source` and yields the daemon, which must exit cleanly afterwards."""
    # That fault's seccomp filter comes with no_new_privs, under which fusermount3 cannot mount.
    if "FAULT_NO_URING" in (popen.get("env") or {}) and os.geteuid() != 0:
        raise unittest.SkipTest("needs root")
    point.mkdir(exist_ok=True)
    log = point.with_suffix(".log")
    command = [CKPTFS, "mount", "-f", source, point, *(f"-o{option}" for option in options)]
    with log.open("wb") as stderr:
        daemon = subprocess.Popen(command, stderr=stderr, **popen)
    try:
        wait_until(lambda: daemon.poll() is not None or os.path.ismount(point))
        assert daemon.poll() is None, log.read_text()
        yield daemon
        run("umount", point)
        # A mount namespace made meanwhile has a copy, which only goes with the mount point.
        point.rmdir()
        point.mkdir()
        assert daemon.wait(60) == 0, log.read_text()
    finally:
        if daemon.poll() != 0:
            daemon.kill()
            subprocess.run(["umount", "-l", point], capture_output=True, check=False)
            daemon.wait()


def isolate(monkeypatch, folder, **more):
    """Nothing of the user's is read, and by default no address leads off this machine."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "HF_", "HUGGING")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
        "AWS_CONFIG_FILE": folder / "config",
        "AWS_SHARED_CREDENTIALS_FILE": folder / "credentials",
        "HF_ENDPOINT": "http://127.0.0.1:1",
        "HF_HOME": folder / "huggingface",
        **more,
    }.items():
        monkeypatch.setenv(name, str(value))
