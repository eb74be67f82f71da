"""since= notices any change of host memory, also where a pack's checksums stand for its bytes."""

import ckptfs
import numpy as np
import pytest

FRAME = 32768  # values


def bits(state):
    return {name: it.tobytes() for name, it in state.items()}


def swap_frames(values):
    values[FRAME : 3 * FRAME] = np.roll(values[FRAME : 3 * FRAME], FRAME)


@pytest.mark.parametrize("compress", [False, True])
def test_every_part_of_a_tensor_counts(tmp_path, compress):
    """The second tensor begins and ends within frames, and the last has no whole one."""
    random = np.random.default_rng(0)
    sizes = {"a": 5000, "b": 5 * FRAME + 77, "c": FRAME + 1}
    old = {
        name: random.integers(1 << 16, size=n, dtype="u2").view("f2") for name, n in sizes.items()
    }
    new = {name: it.copy() for name, it in old.items()}
    for it in new.values():
        it.view("u2")[::1000] += 1
    ckptfs.save(old, tmp_path / "0", compress=compress)
    ckptfs.save(new, tmp_path / "1", base=tmp_path / "0")
    held = {name: np.empty_like(it) for name, it in old.items()}

    def follow(name, change):
        done = ckptfs.load_into(held, tmp_path / "0")
        change(held[name].view("u2"))
        done = ckptfs.load_into(held, tmp_path / "1", since=done)
        assert bits(held) == bits(new)
        return done.report.way == "updated in place"

    assert follow("b", lambda _: None)
    assert not follow("b", swap_frames)
    for name, size in sizes.items():
        for at in [*range(0, size, FRAME // 2), size - 1]:
            assert not follow(name, lambda it, at=at: it.put(at, it[at] ^ 1)), (name, at)
