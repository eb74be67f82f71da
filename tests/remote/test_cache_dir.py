"""`cache_dir` fetches each byte once, and never gives a wrong one."""

import dataclasses
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from mount.kit import noise, safetensors_bytes
from remote.kit import MIB, WEIGHTS, first, is_bulk, put_model, reads
from remote.servers import send_file
from support import CKPTFS, refusal, run, sha256, wait_until


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "a/cache"


@pytest.fixture
def model(minio, s3):
    return put_model(minio, f"{s3}/m")


def kept(cache):
    return sorted(cache.glob("ckptfs-*/[!.]*"))


def fetched(proxy, url, cache, *options, expected=WEIGHTS):
    """Checks the tensor's bytes, and returns how many MiB came from the server."""
    proxy.requests.clear()
    assert reads(url, "w", expected, f"--cache_dir={cache}", *options)
    return round(proxy.sent / MIB)


def test_slices_add_up_and_a_new_version_is_fetched(minio, proxy, model, cache):
    part = run("cat", model, "w", f"{MIB}:{2 * MIB}", "--cache_dir", cache).stdout
    assert sha256(part) == sha256(WEIGHTS[MIB : 2 * MIB])
    assert fetched(proxy, model, cache) == 8
    assert fetched(proxy, model, cache) == 0
    other = WEIGHTS[::-1].copy()
    assert fetched(proxy, put_model(minio, model, other), cache, expected=other) == 12


def test_processes_share_their_requests(proxy, model, cache):
    """None gets past the header until all have asked for it."""

    def hold(request):
        together.wait(30)

    together = threading.Barrier(4)
    proxy.fault = first(4, hold, lambda request: request.range)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: reads(model, "w", WEIGHTS, f"--cache_dir={cache}"), range(4)))
    assert round(proxy.sent / MIB) == 12


def test_damage_costs_only_a_fetch(proxy, model, cache):
    fetched(proxy, model, cache)
    [file] = kept(cache)
    with file.open("r+b") as opened:
        opened.seek(2 * MIB)
        opened.write(bytes(3 * MIB))
    assert fetched(proxy, model, cache) == 3
    with file.open("r+b") as opened:
        opened.truncate(8 * MIB)
    assert fetched(proxy, model, cache) == 4
    file.write_bytes(noise(9, file.stat().st_size // 4).tobytes())
    assert fetched(proxy, model, cache) == 12
    assert fetched(proxy, model, cache) == 0


def test_a_kill_in_the_middle_of_a_fetch(proxy, model, cache):
    def stall(request):
        return dataclasses.replace(proxy.answer(request), cut=MIB, end="stall")

    proxy.fault = first(99, stall)
    with subprocess.Popen([CKPTFS, "load", "--device=cpu", f"--cache_dir={cache}", model]) as child:
        wait_until(lambda: any(it.sent for it in proxy.requests if is_bulk(it)))
        child.kill()
    proxy.fault = lambda _: None
    assert reads(model, "w", WEIGHTS, f"--cache_dir={cache}")


@pytest.mark.slow
def test_what_was_used_longest_ago_makes_room(minio, s3, proxy, cache):
    a, b, c = (put_model(minio, f"{s3}/{name}") for name in "abc")
    for url, mib in (a, 12), (b, 12), (a, 0), (c, 12), (a, 0), (b, 12):
        assert fetched(proxy, url, cache, "--cache_dir_size=32M") == mib
        assert sum(file.stat().st_size for file in kept(cache)) <= 32 * MIB


def test_a_file_that_is_larger_than_the_cache(minio, s3, proxy, cache):
    large = noise(3, 10 * MIB)
    fetched(proxy, put_model(minio, s3, large), cache, "--cache_dir_size=32M", expected=large)
    assert 0 < sum(file.stat().st_size for file in kept(cache)) <= 32 * MIB


def test_urls_that_differ_only_in_their_query(serve, cache, tmp_path):
    """The server gives both one ETag, as nginx would for equal sizes and times."""

    def answer(request):
        reply = send_file(request, tmp_path / request.target[-1])
        return dataclasses.replace(reply, headers={**reply.headers, "ETag": '"1"', **same_time})

    server, same_time = serve(answer), {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    for i in 1, 2:
        (tmp_path / str(i)).write_bytes(safetensors_bytes({"w": noise(i, 50_000)}))
        url = f"{server.url}/m.safetensors?id={i}"
        assert reads(url, "w", noise(i, 50_000), f"--cache_dir={cache}")


def test_a_mount_shares_it_and_it_is_private(proxy, model, cache, mount, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert reads(mount(model, "cache_dir=a/cache"))
    assert fetched(proxy, model, cache) == 0
    [folder] = cache.iterdir()
    assert not any(path.stat().st_mode & 0o77 for path in (folder, *folder.iterdir()))
    folder.chmod(0o755)
    (tmp_path / "point").mkdir()
    assert "mode 0700" in refusal("cat", model, "w", "--cache_dir", cache)
    assert "mode 0700" in refusal("mount", model, "point", "-o", f"cache_dir={cache}")
