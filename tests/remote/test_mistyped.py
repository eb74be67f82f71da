"""What looks like a URL, and is neither one that ckptfs knows nor a local path."""

import ckptfs
import pytest
from formats.craft import safetensors, write
from support import refusal, run

MODEL = {"model.safetensors": safetensors({"w": b"1"})}


@pytest.mark.parametrize(
    "url",
    [
        "htps://me:hunter2@host.invalid/x",
        "htps:/me:hunter2@host.invalid/x",
        "https//me:hunter2@host.invalid/x",
        " https://host.invalid/x?sig=hunter2",
    ],
)
def test_it_is_refused_without_its_secrets(tmp_path, monkeypatch, url):
    monkeypatch.chdir(write(tmp_path / "model", MODEL))
    for command in (
        *([name, url] for name in ("ls", "stats", "verify", "load", "bench")),
        *([name, url, "."] for name in ("diff", "cat", "pack", "export", "mount")),
        *([name, ".", url] for name in ("diff", "pack", "export")),
        ["pack", ".", "../out", "--base", url],
        ["ls", ".", "--assets", url],
    ):
        message = refusal(*command)
        assert "a URL begins with one of s3://" in message and "hunter" not in message, command
    with pytest.raises(ValueError, match="a URL begins with") as caught:
        ckptfs.open(url)
    assert "hunter" not in repr(caught.value)


def test_a_folder_that_is_named_like_a_scheme_is_local(tmp_path):
    write(tmp_path / "run:/a:b@c", MODEL)
    assert run("cat", "run://a:b@c", "w", cwd=tmp_path).stdout == b"1"
