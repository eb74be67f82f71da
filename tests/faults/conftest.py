import shutil

import numpy as np
import pytest
from gpu.harness import BALLAST, Piece, sliced, whole
from gpu.models import Model
from support import corpus_case, run, sha256


def copy_case(case, folder):
    """A case of the corpus, with its first tensors as bytes."""
    source, expected = corpus_case(case)
    shutil.copytree(source if source.is_dir() else source.parent, folder / case)
    path = folder / case if source.is_dir() else folder / case / source.name
    pieces = []
    for name, tensor in list(expected["tensors"].items())[:3]:
        data = run("cat", path, name).stdout
        assert sha256(data) == tensor["sha256"]
        pieces.append(Piece(name, np.frombuffer(data, "u1")))
    return path, pieces


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    """By format, a small checkpoint in one folder and what to load from it."""
    folder = tmp_path_factory.mktemp("faults")
    shapes = {"small": ("F32", (33, 17)), "large": ("BF16", (1100, 2000))}
    model = Model(folder / "model", shapes, ballast=True)
    model.arrays["large"] = model.arrays["large"] & 0x81FF  # exponents that compress
    model.save_safetensors()
    run("pack", model.path, folder / "model.pack", "--compress", "--exclude=ballast")
    pieces = [
        whole(model)[0],
        sliced(model, "large", (slice(None), slice(100, 200))),
        sliced(model, "large", (slice(1040, 1060), slice(0, 50)), [2, 44]),
    ]
    yield {
        "safetensors": (model.path, [*pieces, BALLAST]),
        "pack": (folder / "model.pack", pieces),
        "dcp": copy_case("dcp_shard1", folder),
        "zstd": copy_case("dcp_zstd", folder),
        "torch": copy_case("pt_views", folder),
    }
    shutil.rmtree(folder)
