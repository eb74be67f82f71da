"""The page about installing. Its builds take minutes, so they are stages of their own."""

import pytest
from support import ROOT


@pytest.mark.page("docs/install.md")
def test_install(page, monkeypatch):
    for text in "sudo apt install build-essential", "pip install .", "pip wheel":
        page.elsewhere(text, "tests/python/check-packaging")
    for text in "dpkg-buildpackage", "autoreconf -i":
        page.elsewhere(text, "tests/install/check")

    monkeypatch.delenv("XDG_CACHE_HOME")
    page.run("export CUDA_HOME")
    page.shell(f'(source {ROOT}/scripts/setup.sh && test "$CUDA_HOME" = "$fetched_cuda")')
