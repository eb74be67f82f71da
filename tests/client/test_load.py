"""`ckptfs load` into host memory: one rank's part, what it reads, and what it refuses."""

import os
import resource
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import BUILD, corpus_case, refusal, run

SOURCE, _ = corpus_case("dcp_fsdp2_tp")


def test_a_rank_loads_its_part():
    # Rank 2 of 3 gets 6 of 0.weight's 20 rows, 6 of 2.weight's 20 columns, and both biases.
    rules = ["--split", "0.weight=0", "--split", "*.weight=-1"]
    report = run("load", SOURCE, "--device", "cpu", "--ways", 3, "--rank", 2, *rules).stdout
    assert f"loaded 4 tensors, {(60 + 60 + 20 + 10) * 4} B, into host memory".encode() in report


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ways 2", "--ways and --split go together"),
        ("--ways 2 --split *=0 --rank 2", "--rank: '2' is not a whole number from 0 to 1"),
        ("--ways 2 --split *=1", "tensor '0.bias': --split *=1: it has only 1 dimensions"),
        ("--ways 2 --split wieght=0", "--split wieght=0 matches nothing"),
        ("--ways 2 --split weight", "is not GLOB=DIM"),
        ("--device tpu", "is not cpu or cuda:N"),
    ],
)
def test_bad_flags(flags, cause):
    assert cause in refusal("load", SOURCE, *flags.split())


@pytest.mark.parametrize("io", ["auto", "direct"])
def test_a_cold_rank_reads_no_other_ranks_rows(io):
    """The kernel's count is the judge, since its own read-ahead is not in ours."""
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:  # the usual one may be in memory
        path = Path(folder, "model.safetensors")
        save_file({f"w{i}": np.ones((4096, 2048), np.float32) for i in range(4)}, path)
        command = [
            "load",
            path,
            "--device=cpu",
            f"--io={io}",
            "--ways=4",
            "--rank=1",
            "--split=*=0",
        ]
        for _ in range(2):  # the first may read the program too
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
            run(*command)
        read = (resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before) * 512
        assert 0.9 <= read / (path.stat().st_size / 4) <= 1.1
