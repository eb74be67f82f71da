import subprocess
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def public():
    """An empty folder that every user can reach, which pytest's own are not."""
    with tempfile.TemporaryDirectory(prefix="ckptfs-test-", dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture
def point(tmp_path):
    path = tmp_path / "mount point"
    path.mkdir()
    yield path
    subprocess.run(["umount", "-l", path], capture_output=True, check=False)
