"""Checkpoints in a real S3 server read as they do from a disk."""

import errno
import io
import json
import os
import tarfile
import threading
import time

import pytest
from formats.craft import contents, manifest
from mount.kit import in_namespace, names, needs_root, noise, safetensors_bytes
from remote.kit import MIB, WEIGHTS, put_model, reads, write_model
from support import CASES, CORPUS, corpus_case, refusal, run, sha256, wait_until


def comparable(found):
    return {key: value for key, value in found.items() if key != "generation"}


@pytest.fixture(scope="session")
def corpus(minio):
    minio.client.create_bucket(Bucket="corpus")
    for case in CASES:
        minio.upload(CORPUS / case / "ckpt", f"s3://corpus/{case}/ckpt")
    return "s3://corpus"


@pytest.mark.parametrize("case", CASES)
def test_the_corpus_through_the_command_and_a_mount(corpus, s3, mount, case):
    path, expected = corpus_case(case)
    url = f"{corpus}/{case}/{expected['open']}"
    found = manifest(url)
    assert comparable(found) == comparable(manifest(path))
    run("verify", url)
    point = mount(url)
    for name, tensor in expected["tensors"].items():
        data = (point / "tensors" / found["tensors"][name]["file"]).read_bytes()
        assert sha256(data) == tensor["sha256"], name


def test_every_command_takes_a_url(minio, s3, tmp_path):
    tensors = write_model(tmp_path / "local")
    url = minio.upload(tmp_path / "local", f"{s3}/run/step1")
    assert "step1" in run("ls", f"{s3}/run/").stdout.decode()
    assert "w1" in run("stats", url).stdout.decode()
    run("load", "--device", "cpu", url)
    run("diff", url, tmp_path / "local")
    run("export", url, tmp_path / "out")
    assert contents(tmp_path / "out") == tensors
    assert (tmp_path / "out/config.json").read_text() == '{"model_type": "test"}'
    for flags in (), ("--compress",):
        run("pack", *flags, url, tmp_path / "copy.pack")
        minio.put(f"{s3}/copy.pack", (tmp_path / "copy.pack").read_bytes())
        assert contents(f"{s3}/copy.pack") == tensors
    run("export", tmp_path / "local", tmp_path / "again", "--assets", url)
    assert (tmp_path / "again/config.json").exists()
    assert "mount it" in refusal("warm", url)


@pytest.mark.parametrize(
    "name", ["a b", "a+b", "k=v", "100%", "%20", "é ü 模型", "a?b#c&d", "v1.x"]
)
def test_odd_keys(minio, s3, tmp_path, name):
    shard = f"{name}.safetensors"
    minio.put(f"{s3}/{name}/{shard}", safetensors_bytes({"w": noise(2, 70_000)}))
    index = json.dumps({"weight_map": {"w": shard}})
    minio.put(f"{s3}/{name}/model.safetensors.index.json", index.encode())
    for url in f"{s3}/{name}", f"{s3}/{name}/{shard}":
        assert reads(url, expected=noise(2, 70_000))
    assert name in run("ls", s3).stdout.decode()


def test_a_listing_of_over_a_thousand_keys(minio, s3, proxy):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for i in range(1010):
            tar.addfile(tarfile.TarInfo(f"m/a +{i}"))
    unpack = {"snowball-auto-extract": "true"}  # MinIO's way to take many keys in one request
    minio.client.put_object(Bucket=s3[5:], Key="all", Body=archive.getvalue(), Metadata=unpack)
    assert reads(put_model(minio, f"{s3}/m"))
    assert any("continuation-token" in request.target for request in proxy.requests)


def test_a_slice_fetches_only_its_bytes(minio, s3, proxy):
    rows = WEIGHTS.reshape(12, -1)
    assert sha256(run("cat", put_model(minio, s3, rows), "w", "5:7,:").stdout) == sha256(rows[5:7])
    assert proxy.sent < 2.1 * MIB
    assert all(request.headers["If-Match"] for request in proxy.requests if request.sent > MIB / 2)


def test_ls_fetches_all_headers_at_once(minio, s3, proxy, tmp_path):
    """No shard's header is sent until all have been asked for."""
    write_model(tmp_path / "m", shards=40, size=200_000)
    url, together = minio.upload(tmp_path / "m", f"{s3}/m"), threading.Barrier(40)

    def hold(request):
        if request.path.endswith(".safetensors") and request.path not in held:
            held.add(request.path)
            together.wait(30)

    held, proxy.fault = set(), hold
    assert len(manifest(url)["tensors"]) == 40
    assert not together.broken
    assert len({(request.target, request.range) for request in proxy.requests}) <= 43
    assert all(request.sent < 40_000 for request in proxy.requests)


def test_a_mount_follows_the_bucket_and_keeps_its_bytes(minio, s3, proxy, mount):
    put_model(minio, f"{s3}/step1")
    minio.put(f"{s3}/step1/config.json", b"{}")
    point = mount(s3, "cache=64M")
    assert names(point) == {"step1"}
    assert (point / "step1/safetensors/config.json").read_bytes() == b"{}"
    run("warm", point / "step1")
    proxy.requests.clear()
    assert reads(point / "step1")
    assert proxy.sent < MIB
    with (point / "step1/tensors/w").open("rb", buffering=0) as old:
        run("evict", point / "step1")
        put_model(minio, f"{s3}/step1", WEIGHTS[::-1].copy())
        with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
            old.read(4096)
    put_model(minio, f"{s3}/step2")
    time.sleep(1.01)  # for which a listing holds
    assert names(point) == {"step1", "step2"}
    wait_until(lambda: (point / "step1/tensors/w").read_bytes() == WEIGHTS[::-1].tobytes())


@needs_root
def test_an_fstab_line(minio, s3, helper, tmp_path):
    put_model(minio, f"{s3}/a model")
    (tmp_path / "p").mkdir()
    options = f"_netdev,nofail,cache=64M,cache_dir={tmp_path}/cache"
    (tmp_path / "fstab").write_text(f"{s3}/a\\040model {tmp_path}/p ckptfs {options} 0 0\n")
    script = """cd "$1"; mount --bind sbin /sbin/
        mount -a -T fstab; mount -a -T fstab; sha256sum p/tensors/w; umount p; ls p"""
    assert in_namespace(script, tmp_path).split() == [sha256(WEIGHTS), "p/tensors/w"]


def test_what_is_missing_or_misspelt(minio, s3):
    assert f"{s3}/none: No such file" in refusal("ls", f"{s3}/none")
    assert f"{s3}/none.pt: No such file" in refusal("ls", f"{s3}/none.pt")
    assert "NoSuchBucket" in refusal("ls", "s3://no-bucket/model")
    assert "hunter2" not in refusal("ls", "s3://key:hunter2@bucket/model")
    minio.put(f"{s3}/empty.safetensors", b"")
    assert "an empty file" in refusal("ls", f"{s3}/empty.safetensors")


def test_a_name_in_an_index_stays_in_its_folder(minio, s3, proxy):
    put_model(minio, s3)
    index = json.dumps({"weight_map": {"w": "../model.safetensors"}})
    minio.put(f"{s3}/m/model.safetensors.index.json", index.encode())
    assert "leaves the folder" in refusal("ls", f"{s3}/m")
    assert not any(request.path.endswith(".safetensors") for request in proxy.requests)
