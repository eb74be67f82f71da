import contextlib
import ctypes
import itertools
import mmap
import os
import signal
import subprocess
import sys

import pytest
from support import BUILD, CKPTFS, ROOT, mounted, wait_until

# The package that `make` built, for these tests and the programs that they start.
sys.path.insert(0, str(BUILD / "python"))
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(BUILD / "python"), os.environ.get("PYTHONPATH")])
)

# A shell starts a background job with Ctrl-C ignored, which the programs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Every AWS client ends its search for credentials at a metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:1"


@pytest.fixture
def mount(tmp_path_factory):
    """mount(source, *options) returns a mount point that lasts for the test."""
    folder, numbers = tmp_path_factory.mktemp("mounts"), itertools.count()
    with contextlib.ExitStack() as stack:

        def make(source, *options, **popen):
            point = folder / f"mount{next(numbers)}"
            stack.enter_context(mounted(source, point, *options, **popen))
            return point

        yield make


@pytest.fixture
def keep_cached():
    """keep_cached(path) puts a file, or a folder's files, in the page cache for the test.

    Some virtual machines empty that cache unasked, so the pages are locked if the limit allows.
    """
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    with contextlib.ExitStack() as stack:

        def keep(path):
            for name in path.iterdir() if path.is_dir() else [path]:
                with name.open("rb") as file:
                    size = ctypes.c_size_t(len(file.read()))
                    how = mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0)
                    address = ctypes.c_void_p(libc.mmap(None, size, *how))
                stack.callback(libc.munmap, address, size)
                libc.mlock(address, size)

        yield keep


@pytest.fixture
def helper(tmp_path):
    """mount.ckptfs, for this build."""
    text = (ROOT / "mount-helpers/mount.ckptfs.in").read_text()
    path = tmp_path / "sbin/mount.ckptfs"
    path.parent.mkdir()
    path.write_text(text.replace("@bindir@", str(CKPTFS.parent)))
    path.chmod(0o755)
    return path


@pytest.fixture
def bucket(tmp_path_factory):
    """bucket(folder, *switches) shows a folder as a mounted bucket; see faults/bucketfs.c."""
    daemons = {}

    def make(folder, *switches):
        point = tmp_path_factory.mktemp("bucket")
        daemon = subprocess.Popen([BUILD / "tests/faults/bucketfs", folder, point, *switches])
        daemons[point] = daemon
        wait_until(lambda: daemon.poll() is not None or os.path.ismount(point))
        assert daemon.poll() is None
        return point

    yield make
    for point, daemon in daemons.items():
        subprocess.run(["fusermount3", "-uz", point], check=False)
        daemon.terminate()
        daemon.wait(60)
