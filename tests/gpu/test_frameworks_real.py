"""Memory from PyTorch's and CuPy's allocators. Each needs a process of its own."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from gpu.harness import Way, environment

ALLOCATORS = [
    ("torch", "", Way.IPC),
    ("torch", "expandable_segments:True", Way.BOUNCE),
    ("torch", "backend:cudaMallocAsync", Way.BOUNCE),
    ("cupy", "", Way.IPC),
]


def test_allocators(model, store_mount, tmp_path):
    expected = tmp_path / "expected.npy"
    np.save(expected, model.arrays["wide"])

    def ways(allocator):
        framework, settings, _ = allocator
        command = [sys.executable, Path(__file__).with_name("frameworks.py"), framework]
        command += ["wide", expected, model.path, store_mount / model.path.name]
        env = {**environment(), "PYTORCH_CUDA_ALLOC_CONF": settings}
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True)
        return [int(word) for word in done.stdout.split()]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(ways, ALLOCATORS)) == [[Way.LOCAL, way] for *_, way in ALLOCATORS]
