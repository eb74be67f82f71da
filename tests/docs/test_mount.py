"""The page about the mount."""

import os
from pathlib import Path

import pytest
from python.helpers import raw

from docs import props


@pytest.mark.page("docs/mount.md")
def test_mount(page):
    model = props.save_run("run", steps=[1]).cpu()

    assert "model.lm_head.weight" in page.run("ckptfs mount run mnt")
    assert Path("part.bin").read_bytes() == raw(model.lm_head.weight.chunk(4, dim=1)[1])

    assert "mnt/step1" in page.run("ckptfs warm")
    assert not os.path.ismount("mnt")
