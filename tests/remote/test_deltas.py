"""Deltas in a bucket."""

import re
import subprocess
import sys

import numpy as np
import pytest
from pack.steps import new_tensor, next_step, write_step
from pack.test_delta import point
from support import ROOT, refusal, run


@pytest.fixture
def sources(tmp_path):
    random = np.random.default_rng(0)
    first = {"w": new_tensor(random, "BF16", [600, 700])}
    return write_step(tmp_path / "a", first), write_step(tmp_path / "b", next_step(random, first))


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
