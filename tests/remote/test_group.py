"""The ranks of a group fetch each byte once, and fail together."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from remote.kit import MIB, first
from remote.servers import s3_error
from support import BUILD

pytestmark = [pytest.mark.torch, pytest.mark.slow]
FAILING = "misfit", "missing", "different", "refused", "interrupted"
# The most that each may fetch, in checkpoints. They come last, to show that the group is in step.
WORKING = {"replicas": 1.1, "shards": 1.1, "uneven": 1.6, "subgroups": 2.2}


def write_model(path):
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    state = {"a": torch.randn(1100, 1000), "b": torch.randn(1000, 2200).bfloat16()}
    state |= {"step": torch.tensor(7), "mask": torch.rand(5) < 0.5, "none": torch.zeros(0, 3)}
    save_file(state, path)
    return path.read_bytes()


def test_four_ranks(minio, s3, proxy, tmp_path):
    def is_far_in(request):
        return "refused" in request.path and request.range and request.range[0] > 7 * MIB

    data, cases = write_model(tmp_path / "model.safetensors"), [*FAILING, *WORKING]
    for case in cases:
        minio.put(f"{s3}/{case}.safetensors", data)
    proxy.fault = first(1, lambda _: s3_error(403, "AccessDenied"), is_far_in)
    command = [
        sys.executable,
        Path(__file__).with_name("group_job.py"),
        s3,
        tmp_path,
        "cpu",
        *cases,
    ]
    env = {**os.environ, "PYTHONPATH": str(BUILD / "python"), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, env=env, check=True)
    for case, most in WORKING.items():
        sent = sum(request.sent for request in proxy.requests if case in request.path)
        assert 0.99 < sent / len(data) <= most, case
