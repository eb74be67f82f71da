"""Deltas in a bucket."""

import collections
import contextlib
import errno
import re
import shutil
import struct
import subprocess
import sys
import threading
from random import Random

import numpy as np
import pytest
from gpu.harness import Client, Load, Refused, random_pieces, whole
from gpu.models import Model
from pack import spec_reader
from pack.helpers import flip, rewrite
from pack.steps import new_tensor, next_step, write_step
from pack.test_delta import point
from remote.kit import MIB, first, reads
from remote.servers import files_of, s3_error
from support import ROOT, peak_memory, refusal, run


@pytest.fixture
def sources(tmp_path):
    random = np.random.default_rng(0)
    before = {"w": new_tensor(random, "BF16", [600, 700])}
    return write_step(tmp_path / "a", before), write_step(tmp_path / "b", next_step(random, before))


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """The folder of packs 0 to 3, of three blocks each, and the bytes of the last."""
    folder, random = tmp_path_factory.mktemp("chain"), np.random.default_rng(0)
    tensors = {"w": new_tensor(random, "BF16", [1100, 4096])}
    for n in range(4):
        tensors = next_step(random, tensors)
        base = ["--base", folder / f"{n - 1}.pack"] if n else []
        run("pack", write_step(folder / "source", tensors), folder / f"{n}.pack", *base)
    return folder, tensors["w"][2]


def test_a_chains_packs_are_asked_side_by_side_and_for_many_blocks_at_once(serve, chain):
    server = serve(files_of(chain[0]))
    headers, changes = threading.Barrier(3, timeout=15), threading.Barrier(3, timeout=15)
    asked = collections.defaultdict(set)

    def wait_for_the_others(request):
        if request.range in asked[request.path]:  # it seemed slow
            return
        asked[request.path].add(request.range)
        with contextlib.suppress(threading.BrokenBarrierError):
            if request.range[0] == 0 and request.path in ("/0.pack", "/1.pack", "/2.pack"):
                headers.wait()
            elif request.range[0] == 4096 and request.path != "/0.pack":
                changes.wait()

    server.fault = wait_for_the_others
    run("load", "--device", "cpu", f"{server.url}/3.pack")
    assert not headers.broken
    assert not changes.broken
    assert [len(asked[f"/{n}.pack"]) for n in (1, 2, 3)] == [3] * 3  # the header and index too
    assert reads(f"{server.url}/3.pack", "w", chain[1])


def test_the_chain_may_have_changed_since_a_delta_was_written(serve, chain, tmp_path):
    folder = shutil.copytree(chain[0], tmp_path / "chain")
    url = f"{serve(files_of(folder)).url}/3.pack"
    flip(folder / "1.pack", spec_reader.Pack(folder / "1.pack").frames[70][0] + 20)
    assert re.search("1.pack: frame 70 .* checksum", refusal("load", "--device", "cpu", url))
    (folder / "0.pack").unlink()
    assert "1.pack: its base is missing" in refusal("ls", url)
    run("pack", chain[0] / "2.pack", tmp_path / "whole.pack")
    (tmp_path / "whole.pack").replace(folder / "2.pack")
    assert reads(url, "w", chain[1])


def test_a_hint_names_nothing_longer_than_a_reference(serve, chain, tmp_path):
    def lengthen(_, index):
        hint = b"1.pack\0" + b"x" * 4000 + b"\0"
        index[index.rindex(b"BASE") :] = b"BASE" + struct.pack("<I", len(hint)) + hint

    folder = shutil.copytree(chain[0], tmp_path / "chain")
    rewrite(folder / "3.pack", lengthen)
    server = serve(files_of(folder))
    run("ls", f"{server.url}/3.pack")
    assert not any("xxx" in request.path for request in server.requests)


def test_a_chain_under_another_layout_takes_no_more_memory(serve, tmp_path):
    """Each worker reads such a base by itself, and would keep room for each of its deltas."""
    random = np.random.default_rng(0)
    tensors = {"w": new_tensor(random, "BF16", [64, 512])}
    for n in range(34):
        tensors = next_step(random, tensors)
        flags = ["--base", tmp_path / f"{n - 1}.pack"] if n else []
        flags += ["--ways", 2, "--split", "w=1"] if n == 33 else []
        run("pack", write_step(tmp_path / "source", tensors), tmp_path / f"{n}.pack", *flags)
    url = serve(files_of(tmp_path)).url
    opened = peak_memory("ls", f"{url}/33.pack")
    assert peak_memory("load", "--device", "cpu", f"{url}/33.pack") < opened + 48 * MIB


@pytest.mark.parametrize("is_far", [False, True])
def test_stress_of_loads_that_share_reads_of_a_chain(serve, chain, is_far):
    """Whole and strided, to a GPU and to the host, and some cancelled; for ThreadSanitizer."""
    path = f"{serve(files_of(chain[0])).url if is_far else chain[0]}/3.pack"
    chance, model = Random(0), Model(path, {})
    model.arrays["w"] = chain[1].reshape(1100, 4096)
    with Client() as client:
        for threads in 1, 2, 7:
            client.open(path, threads=threads)
            loads = [
                Load(client, whole(model), 0),
                Load(client, whole(model), 1, allocator="host"),
                Load(client, whole(model) + random_pieces(chance, model, 2), 2),
            ]
            for load in loads:
                load.start()
            loads[0].cancel()
            for load in loads:
                try:
                    load.wait()
                except Refused as refused:
                    assert load is loads[0] and refused.errno == errno.ECANCELED, refused
                    load.run()
                load.check()
            client.reset()


def test_a_failing_server_does_not_cost_a_base(s3, minio, proxy, sources, monkeypatch):
    minio.put(base := f"{s3}/run/a/model.safetensors", stored := sources[0].read_bytes())
    run("pack", sources[1], f"{s3}/run/b.pack", "--base", f"{s3}/run/a")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    proxy.fault = first(99, lambda _: s3_error(503, "SlowDown"), lambda request: request.range)
    assert "SlowDown" in refusal("pack", sources[1], base)
    assert minio.get(base) == stored


def test_a_delta_and_its_base_in_a_bucket(s3, sources):
    run("pack", sources[0], f"{s3}/init/0.pack")
    run("pack", sources[1], f"{s3}/init/1.pack", "--base", f"{s3}/init/0.pack")
    run("pack", sources[0], f"{s3}/run/2.pack", "--base", f"{s3}/init/1.pack")
    run("diff", f"{s3}/init/1.pack", sources[1])
    run("diff", f"{s3}/run/2.pack", sources[0])
    assert "is needed as the base of" in refusal("pack", sources[1], f"{s3}/init/0.pack")
    for output, base in (
        (f"{s3}/3.pack", sources[0]),
        (sources[0].with_name("3"), f"{s3}/init/0.pack"),
    ):
        assert "no relative path leads" in refusal("pack", sources[1], output, "--base", base)


def test_a_reference_stays_in_its_bucket(s3, minio, proxy, sources):
    run("pack", sources[1], delta := sources[1].with_name("1.pack"), "--base", sources[0])
    for n, reference in enumerate(["../other/a", str(sources[0]), "s3://other/a"]):
        point(delta, reference.encode())
        minio.put(f"{s3}/{n}.pack", delta.read_bytes())
        assert "is no relative path that can be followed" in refusal("ls", f"{s3}/{n}.pack")
    assert not any("other" in request.path for request in proxy.requests)


@pytest.mark.torch
@pytest.mark.slow
def test_a_follower_with_another_sharding_keeps_up_with_a_trainer(s3):
    example = [sys.executable, ROOT / "examples" / "sync_weights.py"]
    with subprocess.Popen(
        [*example, "follow", f"{s3}/run", "--ranks=3"], stdout=subprocess.PIPE, text=True
    ) as follower:
        try:
            subprocess.run([*example, "train", f"{s3}/run", "--ranks=2"], check=True, timeout=500)
            said = follower.communicate(timeout=500)[0]
        finally:
            follower.terminate()
    assert follower.returncode == 0
    found = re.findall(r"step (\d+) is equal: (\d+) bytes, (.*)", said)
    assert [int(it[0]) for it in found] == [n for n in range(51) if n % 10 not in (3, 6, 7)]
    # Steps 0, 17 and 34 are written in full, and the follower skips the second.
    assert [int(step) for step, _, way in found if way != "updated in place"] == [0, 18, 34]
    assert np.median([int(size) for _, size, _ in found]) < int(found[0][1]) / 10
