"""Every way of reading keeps many requests in flight, since each waits long."""

import json
import shutil
import struct
import threading

import pytest
from remote.kit import MIB
from remote.servers import Reply
from support import run

SIZE, WANTED = 192 * MIB, 28
TEXT = json.dumps({"w": {"dtype": "F32", "shape": [SIZE // 4], "data_offsets": [0, SIZE]}})
HEAD = struct.pack("<Q", len(TEXT)) + TEXT.encode()


@pytest.fixture
def url(serve):
    """A file of zeros. Past the part in which read-ahead grows, answers wait for many requests."""
    asked, enough = set(), threading.Event()

    def answer(request):
        if not request.path.endswith("/m.safetensors"):
            return Reply(404)
        first, end = request.range[0], min(request.range[1], len(HEAD) + SIZE)
        if first >= 48 * MIB and not late:
            asked.add(first)
            if len(asked) >= WANTED:
                enough.set()
            if not enough.wait(15):
                late.append(len(asked))
        headers = {"ETag": '"1"', "Content-Range": f"bytes {first}-{end - 1}/{len(HEAD) + SIZE}"}
        return Reply(206, HEAD[first:end].ljust(end - first, b"\0"), headers)

    late = []
    yield f"{serve(answer).url}/m.safetensors"
    assert enough.is_set()
    assert not late


@pytest.mark.parametrize(
    "command", ["cat URL w", "stats URL", "export URL out", "pack URL out/m.pack"]
)
def test_commands(url, command, tmp_path):
    arguments = command.replace("URL", url).split()
    (tmp_path / "out").mkdir()
    run(*arguments, cwd=tmp_path)
    shutil.rmtree(tmp_path / "out")


def test_a_load_into_host_memory_from_a_mount(url, mount):
    run("load", "--device=cpu", mount(url, "cache=0"))
