"""Destinations that share memory are written as if one after another."""

import random

import ckptfs
import numpy as np
import pytest
from ckptfs._overlap import footprint, turns


def random_view(rng, base):
    view = base.reshape(rng.choice([(4, 6, 8), (24, 8), (6, 32), (192,)]))
    starts = [rng.randrange(n) for n in view.shape]
    stops = [rng.randint(at, n) for at, n in zip(starts, view.shape, strict=True)]
    box = tuple(slice(*ends, rng.choice([1, 1, 2])) for ends in zip(starts, stops, strict=True))
    view = view if rng.random() < 0.1 else view[box]
    return view.transpose(rng.sample(range(view.ndim), view.ndim))


@pytest.mark.parametrize("seed", range(3))
def test_the_last_slice_wins(tmp_path, seed):
    rng, data = random.Random(seed), np.random.default_rng(seed)
    shapes = {"1": (192,), "2": (32, 32), "3": (8, 8, 8)}
    stored = [{k: data.random(it, np.float32) for k, it in shapes.items()} for _ in range(2)]
    for i, state in enumerate(stored):
        ckptfs.save(state, tmp_path / f"{i}.pack")
    with ckptfs.open(tmp_path / "0.pack") as a, ckptfs.open(tmp_path / "1.pack") as b:
        for _ in range(100):
            got, pairs = np.zeros(192, np.float32), []
            for _ in range(rng.randint(2, 6)):
                view, which = random_view(rng, got), rng.randrange(2)
                name, box = str(view.ndim), tuple(map(slice, view.shape))
                pairs.append(((a, b)[which][name][box], view))
                view[...] = stored[which][name][box]
            want = got.copy()
            got[:] = 0
            ckptfs.fill(pairs)
            assert got.tobytes() == want.tobytes()


def test_blocks_of_one_array_load_together():
    fused = np.empty((3, 8, 12), np.float32)
    rows, columns = (slice(4), slice(4, 8)), (slice(2, 5), slice(5, 12))
    views = [fused[:, down, across] for down in rows for across in columns]
    prints = [footprint(it.ctypes.data, 4, it.shape, it.strides) for it in views]
    assert set(turns(dict(enumerate(prints))).values()) == {0}
