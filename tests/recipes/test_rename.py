"""The rename option, beside sed."""

import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import refusal, run

NAMES = ["net.blocks.0.w", "net.blocks.12.w", "net.head", "net.größe"]


@pytest.fixture
def source(tmp_path):
    save_file({name: np.full(2, i, "u1") for i, name in enumerate(NAMES)}, tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize(
    "renames",
    [
        [r"^blocks\.([0-9]+)\.w$=layers.\1.weight"],
        [r"\.=_", "s_=s-"],
        ["^=model."],
        ["$=.x=y"],
        [r"(head)|(w)$=<\1\2\0>"],
        ["e*=~"],
    ],
    ids=str,
)
def test_names_change_as_sed_changes_them(source, mount, renames):
    script = "".join("s/{}/{}/g;".format(*it.split("=", 1)) for it in renames)
    stripped = "\n".join(name.removeprefix("net.") for name in NAMES[:3])
    wanted = subprocess.check_output(["sed", "-E", script], input=stripped, text=True).split("\n")
    options = ["exclude=*ß*", "strip=net.", *(f"rename={it}" for it in renames)]
    point = mount(source, *options)
    for number, name in enumerate(wanted):
        assert run("cat", source, name, *(f"--{it}" for it in options)).stdout == bytes(
            [number] * 2
        )
        assert (point / "tensors" / name).read_bytes() == bytes([number] * 2)


@pytest.mark.parametrize(
    ("rename", "cause"),
    [
        ("blocks", "is not PATTERN=REPLACEMENT"),
        ("(=x", "Unmatched"),
        (r"blocks\.(\d+)=\1", "[0-9] is a digit"),
        (r"(blocks)=\2", "is not one of the pattern's groups"),
        ("layers=blocks", "matches nothing"),
        ("[0-9]+=N", "both named 'net.blocks.N.w'"),
    ],
)
def test_a_bad_rename_is_refused(source, rename, cause):
    assert cause in refusal("ls", source, "--rename", rename)
