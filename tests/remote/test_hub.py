"""hf://, against a mock with the hub's redirects and errors."""

import collections
import hashlib
import json
import re
import shutil
import urllib.parse

import pytest
from formats.craft import contents, manifest
from remote.kit import MIB, first, reads, write_model
from remote.servers import Reply, send_file
from support import refusal, run

OLD, NEW = "a" * 40, "b" * 40
ROUTE = re.compile(
    r"(?:/api/models)?/org/name/(revision|tree|resolve)/([^/?]+)/?([^?]*)(?:\?(\d+))?"
)


def hub_error(status, code):
    return Reply(status, headers={"X-Error-Code": code})


class Hub:
    """Each commit is a folder. Weights lie on another server, under URLs that can expire."""

    def __init__(self, root, serve):
        self.root, self.signature = root, 1
        self.refs = {"main": OLD, "refs/pr/1": NEW, OLD: OLD, NEW: NEW}
        self.api, self.cdn = serve(self.answer), serve(self.deliver)

    def answer(self, request):
        found = ROUTE.fullmatch(request.target)
        if not found:
            return hub_error(401, "RepoNotFound")
        kind, revision, name, page = (urllib.parse.unquote(it or "") for it in found.groups())
        if revision not in self.refs:
            return hub_error(404, "RevisionNotFound")
        if kind == "revision":
            return Reply(200, json.dumps({"sha": self.refs[revision]}).encode())
        path = self.root / self.refs[revision] / name
        if not path.exists():
            return hub_error(404, "EntryNotFound")
        if kind == "tree":
            return self.listing(request, path, int(page or 0))
        if path.suffix != ".safetensors":
            return send_file(request, path)
        signed = f"{self.cdn.url}/{path.relative_to(self.root)}?sig={self.signature}"
        return Reply(302, headers={"Location": signed})

    def listing(self, request, folder, start):
        paths = sorted(folder.iterdir())
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": "/".join(path.relative_to(self.root).parts[1:]),
                "size": path.stat().st_size,
                "oid": hashlib.sha1(bytes(path)).hexdigest(),
            }
            for path in paths[start : start + 3]
        ]
        link = f'<{self.api.url}{request.target.partition("?")[0]}?{start + 3}>; rel="next"'
        return Reply(
            200, json.dumps(entries).encode(), {"Link": link} if paths[start + 3 :] else {}
        )

    def deliver(self, request):
        if not request.target.endswith(f"sig={self.signature}"):
            return Reply(403)
        return send_file(request, self.root / request.path[1:])


@pytest.fixture
def tensors(tmp_path):
    write_model(tmp_path / "hub" / NEW / "unet", shards=3)
    return write_model(tmp_path / "hub" / OLD, size=5 * MIB)


@pytest.fixture
def hub(tmp_path, tensors, serve, monkeypatch):
    mock = Hub(tmp_path / "hub", serve)
    monkeypatch.setenv("HF_ENDPOINT", mock.api.url)
    return mock


def test_each_file_is_resolved_once_and_the_token_stays_with_the_hub(hub, tensors, tmp_path):
    (tmp_path / "huggingface").mkdir()
    (tmp_path / "huggingface/token").write_text("hf_hunter2\n")
    run("export", "hf://org/name", tmp_path / "out")
    assert contents(tmp_path / "out") == tensors
    assert (tmp_path / "out/config.json").exists()
    assert {it.headers["Authorization"] for it in hub.api.requests} == {"Bearer hf_hunter2"}
    assert {it.headers["Authorization"] for it in hub.cdn.requests} == {None}
    resolved = collections.Counter(
        it.path for it in hub.api.requests if it.path.endswith("tensors")
    )
    assert list(resolved.values()) == [1, 1]


def test_revisions_and_subfolders(hub):
    for revision in NEW, "refs/pr/1", "refs%2Fpr%2F1":
        found = manifest(f"hf://org/name@{revision}/unet")
        assert len(found["tensors"]) == 3
    assert "unet" in run("ls", f"hf://org/name@{NEW}").stdout.decode()
    assert len(manifest("hf://org/name/model-00001-of-00002.safetensors")["tensors"]) == 1


def test_a_mount_keeps_its_commit_and_renews_signed_urls(hub, tensors, mount):
    point = mount("hf://org/name")
    hub.refs["main"], hub.signature = NEW, 2
    assert (point / "tensors/w1").read_bytes() == tensors["w1"]
    assert (point / "safetensors/config.json").read_text() == '{"model_type": "test"}'


def test_errors_name_their_cause(hub, tensors, monkeypatch):
    assert "no such model; if it is private, set HF_TOKEN" in refusal("ls", "hf://org/other")
    assert "no such revision" in refusal("ls", "hf://org/name@v9")
    assert "No such file" in refusal("ls", "hf://org/name/none")
    hub.api.fault = first(2, lambda _: Reply(429, headers={"RateLimit": '"api";r=0;t=0'}), bool)
    assert reads("hf://org/name", "w0", tensors["w0"])
    monkeypatch.setenv("HF_TOKEN", "hf_hunter2")
    hub.api.fault = lambda it: hub_error(403, "GatedRepo") if "/resolve/" in it.path else None
    message = refusal("ls", "hf://org/name")
    assert "gated" in message
    assert "hunter2" not in message
    hub.api.fault, hub.cdn.fault = lambda _: None, lambda _: Reply(403)
    assert "HTTP 403" in refusal("ls", "hf://org/name")


def test_the_cache_is_used_and_serves_offline(hub, tensors, tmp_path, monkeypatch):
    repo = tmp_path / "huggingface/hub/models--org--name"
    snapshot = shutil.copytree(hub.root / OLD, repo / "snapshots" / OLD)
    (snapshot / "model-00002-of-00002.safetensors").write_bytes(b"of another size")
    assert contents("hf://org/name") == tensors
    assert {it.path[-25:] for it in hub.cdn.requests} == {"0002-of-00002.safetensors"}

    shutil.copytree(hub.root / OLD, snapshot, dirs_exist_ok=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.api.requests.clear()
    assert "not in the hub's cache" in refusal("ls", "hf://org/name")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(OLD)
    assert contents("hf://org/name") == tensors
    assert not hub.api.requests
