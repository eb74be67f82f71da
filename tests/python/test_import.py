"""What the library and the extension ask of a process that has loaded much else before them."""

import subprocess

import pytest
from ckptfs import _core
from support import BUILD


@pytest.mark.parametrize("path", [_core.__file__, BUILD / ".libs/libckptfs.so"], ids=["core", "c"])
def test_no_static_thread_storage_is_needed(path):
    """Other libraries can use up the little that there is, and dlopen() would then fail."""
    entries = subprocess.check_output(["readelf", "--dynamic", path], text=True)
    assert "libc.so" in entries
    assert "STATIC_TLS" not in entries
