"""What is written to a bucket equals what a disk gets, and appears whole or not at all."""

import dataclasses
import signal
import subprocess
import threading

import pytest
from formats.craft import contents
from remote.kit import MIB, first, write_model
from remote.servers import Reply, s3_error
from support import CKPTFS, refusal, run, sha256, wait_until


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Three parts' worth, with an asset in a subfolder."""
    folder = tmp_path_factory.mktemp("writing") / "model"
    write_model(folder, size=6 * MIB)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/a b+é.jinja").write_text("{{ x }}")
    (folder / "merges.txt").write_text("")
    run("pack", folder, folder.with_suffix(".pack"))
    return folder


@pytest.fixture
def small(tmp_path):
    write_model(tmp_path / "small")
    return tmp_path / "small"


def is_part(request):
    return "partNumber=" in request.target


def is_beginning(request):
    return request.method == "POST" and "uploadId=" not in request.target


def is_last(request):
    return request.method == "POST" and "uploadId=" in request.target


def assert_packed(minio, url, model):
    assert sha256(minio.get(url)) == sha256(model.with_suffix(".pack").read_bytes())
    assert not minio.uploads(url)


def test_a_pack_goes_in_parallel_parts(minio, s3, proxy, model):
    """No part is answered until all have arrived."""

    def hold(request):
        together.wait(30)

    together = threading.Barrier(3)
    proxy.fault = first(3, hold, is_part)
    run("pack", model, f"{s3}/a b/m+1.pack")
    assert not together.broken
    assert_packed(minio, f"{s3}/a b/m+1.pack", model)


@pytest.mark.parametrize("flags", [[], ["--compress"]])
def test_parts_that_many_threads_fill(minio, s3, tmp_path, flags):
    write_model(tmp_path / "m", size=13 * MIB)
    for target in f"{s3}/m.pack", tmp_path / "m.pack":
        run("pack", *flags, tmp_path / "m", target)
    assert_packed(minio, f"{s3}/m.pack", tmp_path / "m")


def test_an_upload_that_cannot_begin(minio, s3, proxy, model):
    """Full parts are waiting for it by then."""
    proxy.fault = first(1, lambda _: s3_error(403, "QuotaExceeded"), is_beginning)
    assert "QuotaExceeded" in refusal("pack", model, f"{s3}/m.pack")
    assert not any(map(is_part, proxy.requests))
    assert minio.keys(s3) == minio.uploads(s3) == []


def test_from_bucket_to_bucket_and_over_an_old_file(minio, s3, small, tmp_path):
    minio.put(f"{s3}/m.pack", b"old")
    run("pack", "--compress", minio.upload(small, f"{s3}/m"), f"{s3}/m.pack")
    run("pack", "--compress", small, tmp_path / "m.pack")
    assert minio.get(f"{s3}/m.pack") == (tmp_path / "m.pack").read_bytes()
    assert "is a file of the source" in refusal("pack", f"{s3}/m.pack", f"{s3}/m.pack")


def test_an_export_appears_only_when_all_has_arrived(minio, s3, proxy, model, tmp_path):
    def look(request):
        seen.append(minio.keys(s3))

    seen, proxy.fault = [], first(99, look, is_part)
    run("export", model, f"{s3}/out/")
    run("export", model, tmp_path / "out")
    files = {str(p.relative_to(tmp_path)): p for p in (tmp_path / "out").rglob("*") if p.is_file()}
    assert seen == [[]] * 3
    assert minio.keys(s3) == sorted(files)
    assert "out/additional_chat_templates/a b+é.jinja" in files
    for key, path in files.items():
        assert sha256(minio.get(f"{s3}/{key}")) == sha256(path.read_bytes()), key
    last = [request.path.rpartition("/")[2] for request in proxy.requests[-2:]]
    assert last == ["model.safetensors", "model.safetensors.index.json"]


@pytest.mark.parametrize("command", ["pack", "export"])
@pytest.mark.parametrize("matches", [is_part, is_last], ids=["part", "last"])
def test_a_failure_leaves_nothing(minio, s3, proxy, model, command, matches):
    proxy.fault = first(1, lambda _: s3_error(403, "QuotaExceeded"), matches)
    assert f"{s3}/out" in (message := refusal(command, model, f"{s3}/out"))
    assert "QuotaExceeded" in message
    assert minio.keys(s3) == minio.uploads(s3) == []


def test_ctrl_c_aborts_and_keeps_the_old_file(minio, s3, proxy, model):
    minio.put(f"{s3}/m.pack", b"old")
    proxy.fault = first(1, lambda _: Reply(200, b"x", cut=0, end="stall"), is_part)
    with subprocess.Popen([CKPTFS, "pack", model, f"{s3}/m.pack"]) as child:
        wait_until(lambda: any(map(is_part, proxy.requests)))
        assert minio.uploads(s3)
        child.send_signal(signal.SIGINT)
        assert child.wait(15)
    assert not minio.uploads(s3)
    assert minio.get(f"{s3}/m.pack") == b"old"


@pytest.mark.parametrize("fault", ["throttled", "late failure", "lost answer"])
def test_what_passes_is_tried_again(minio, s3, proxy, model, fault):
    def lose(request):
        return dataclasses.replace(proxy.answer(request), cut=0, end="reset")

    proxy.fault = {
        "throttled": first(2, lambda _: s3_error(503, "SlowDown"), is_part),
        "late failure": first(1, lambda _: s3_error(200, "InternalError"), is_last),
        "lost answer": first(1, lose, is_last),
    }[fault]
    run("pack", model, f"{s3}/m.pack")
    assert_packed(minio, f"{s3}/m.pack", model)


def test_of_two_exports_to_one_folder_the_first_stands(minio, s3, proxy, small):
    def overtake(request):
        minio.put(f"{s3}/out/model.safetensors", b"theirs")

    proxy.fault = first(1, overtake, lambda request: request.method == "PUT")
    assert "another writer" in refusal("export", small, f"{s3}/out")
    assert minio.keys(s3) == ["out/model.safetensors"]
    assert minio.get(f"{s3}/out/model.safetensors") == b"theirs"


def test_a_server_without_conditions_or_the_right_to_list(minio, s3, proxy, small):
    def refuse(request):
        if "list-type" in request.target:
            return s3_error(403, "AccessDenied")
        return s3_error(501, "NotImplemented") if request.headers["If-None-Match"] else None

    proxy.fault = refuse
    run("export", small, f"{s3}/out")
    assert contents(f"{s3}/out/model.safetensors") == contents(small)


def test_places_that_cannot_be_written(minio, s3, small):
    minio.put(f"{s3}/full/file", b"x")
    for url in s3, f"{s3}/full", f"{s3}/full/file":
        assert "not an empty folder" in refusal("export", small, url)
    for url in s3, f"{s3}/full":
        assert "not a regular file" in refusal("pack", small, url)
    assert "names a folder" in refusal("pack", small, f"{s3}/new/")
    assert "NoSuchBucket" in refusal("pack", small, "s3://no-bucket/m.pack")
    for command in "pack", "export":
        message = refusal(command, small, "http://me:hunter2@127.0.0.1:1/out?key=hunter2")
        assert "can only be read" in message
        assert "hunter2" not in message
    assert minio.keys(s3) == ["full/file"]
