"""A GPU puts chains of deltas together, and updates destinations in place, to the same bits."""

import copy
import errno
import random
import shutil

import numpy as np
import pytest
from gpu.harness import MARGIN, Buffer, Load, Piece, Refused, Way, lay_out, random_pieces, whole
from gpu.models import cast
from pack import spec_reader
from pack.helpers import craft_frame, flip
from pack.steps import stepped
from support import run

# The third is so dense that a kernel takes a frame's changes in several turns, with the later ones.
SHARES = [0.02, 0.002, 0.5, 0.45, 0, 0.02]
TILES = ["--ways", 2, "--split", "bf16=1", "--split", "f32=2"]


@pytest.fixture(scope="module")
def steps(store, weights):
    """Models whose paths are packs in one chain. The `noise` changes wholly at each step."""
    generator, made = np.random.default_rng(0), [copy.copy(weights)]
    (folder := store / "chain").mkdir()
    for n, share in enumerate([None, *SHARES]):
        model = made[-1]
        if n:
            made.append(model := copy.copy(model))
            model.arrays = {k: stepped(generator, it, share) for k, it in model.arrays.items()}
            model.arrays["noise"] = generator.integers(1 << 16, size=(300, 400), dtype="u2")
        model.path = store / f"step{n}"
        model.source = model.save_safetensors(aligned=True).path
        model.path = folder / f"{n}.pack"
        base = ["--base", made[-2].path] if n else ["--compress"]
        run("pack", model.source, model.path, *base, *TILES, "--io=buffered")
    return made


class Follower:
    """Destinations that stay where they are, from step to step."""

    def __init__(self, client, pieces, allocator="plain"):
        self.client, self.pieces = client, pieces
        self.buffer, self.offsets = lay_out(client, pieces, allocator=allocator)

    def start(self, path, follows=True):
        self.client.open(path)
        load = Load(self.client)
        load.add(self.pieces, self.buffer, self.offsets)
        self.client("mark", load.number, int(follows))
        return load

    def go_to(self, model, path=None, follows=True):
        report = self.start(path or model.path, follows).run()
        for piece, offset in zip(self.pieces, self.offsets, strict=True):
            array = model.arrays[piece.name][piece.box or ...]
            array = cast(array, model.dtypes[piece.name], piece.dtype) if piece.dtype else array
            self.buffer.expect(array, offset, piece.strides)
        self.buffer.check()
        return report


def pieces_of(model, seed):
    return whole(model) + random_pieces(random.Random(seed), model, 12)


def matrix_of(model):
    return [Piece("bf16", model.arrays["bf16"])]


@pytest.mark.parametrize("allocator", ["plain", "host"])
@pytest.mark.parametrize("step", [1, 6])
def test_a_chain_is_loaded_afresh(client, steps, reach, allocator, step):
    client.open(reach(steps[step].path))
    Load(client, pieces_of(steps[step], step), allocator=allocator).verify()


def test_a_chain_crosses_the_link_coded(client, steps):
    client.open(steps[2].path)
    assert Way.GPU_DECODED in Load(client, matrix_of(steps[2])).verify().ways
    array = steps[2].arrays["bf16"]
    Load(client, [Piece("bf16", cast(array, "BF16", "F32"), dtype="F32")]).verify()


def test_a_chain_on_another_format_and_layout(client, steps, tmp_path):
    run("pack", steps[1].source, tmp_path / "1", "--base", steps[0].source, *TILES)
    run("pack", steps[2].source, tmp_path / "2", "--base", tmp_path / "1")
    client.open(tmp_path / "2")
    Load(client, pieces_of(steps[2], 0)).verify()
    follower = Follower(client, matrix_of(steps[0]))
    follower.go_to(steps[0], steps[0].source, follows=False)
    assert Way.UPDATED not in follower.go_to(steps[1], tmp_path / "1").ways
    assert follower.go_to(steps[2], tmp_path / "2").ways == Way.UPDATED


@pytest.mark.parametrize("allocator", ["plain", "vmm", "host"])
@pytest.mark.parametrize("route", [[1, 2, 3, 4, 5, 6], [2, 2, 6, 1, 3], [6]])
def test_any_boxes_follow_any_steps(client, steps, allocator, route):
    follower = Follower(client, pieces_of(steps[0], f"{allocator}{route}"), allocator)
    follower.go_to(steps[0], follows=False)
    ways = [follower.go_to(steps[step]).ways for step in route]
    assert Way.UPDATED in ways[0] or route == [6]


@pytest.mark.parametrize("allocator", ["plain", "host"])
def test_a_rank_reads_only_its_part_of_the_changes(client, steps, keep_cached, allocator):
    keep_cached(steps[1].path)
    box = slice(0, 1204), slice(0, 2050)
    follower = Follower(client, [Piece("bf16", steps[0].arrays["bf16"][box], box)], allocator)
    follower.go_to(steps[0], follows=False)
    report = follower.go_to(steps[1])
    assert (report.ways, report.way) == (Way.UPDATED, "updated in place")
    assert 0 < report.page_cache < 0.02 * follower.pieces[0].array.nbytes


@pytest.mark.parametrize("allocator", ["plain", "host"])
def test_a_destination_that_was_touched_is_loaded_in_full(client, steps, allocator):
    generator = random.Random(allocator)
    pieces = [it for it in random_pieces(generator, steps[0], 400) if it.name in ("bf16", "f32")]
    follower = Follower(client, pieces[:6], allocator)
    follower.go_to(steps[0], follows=False)
    buffer, places = follower.buffer, np.flatnonzero(follower.buffer.wanted)
    for step, at in (1, places[0]), (2, places[-1]), (2, generator.choice(places)):
        buffer.expected[at] ^= 1 << generator.randrange(8)
        buffer.upload_expected()
        assert {Way.UPDATED, Way.LOCAL} <= set(follower.go_to(steps[step]).ways)


def test_another_request_or_a_cast_is_loaded_in_full(client, steps):
    array, top, bottom = steps[0].arrays["bf16"], slice(0, 602), slice(602, 1204)
    follower = Follower(client, [Piece("bf16", array[top], (top, slice(0, 4099)))])
    follower.go_to(steps[0], follows=False)
    follower.pieces = [Piece("bf16", array[bottom], (bottom, slice(0, 4099)))]
    assert Way.UPDATED not in follower.go_to(steps[1]).ways
    widened = Follower(client, [Piece("bf16", cast(array, "BF16", "F32"), dtype="F32")])
    assert all(Way.UPDATED not in widened.go_to(step).ways for step in steps[:2])


def test_a_destination_that_is_named_twice_changes_once(client, steps):
    follower = Follower(client, matrix_of(steps[0]))
    follower.pieces, follower.offsets = follower.pieces * 2, follower.offsets * 2
    follower.go_to(steps[0], follows=False)
    assert follower.go_to(steps[1]).ways == Way.UPDATED


@pytest.mark.parametrize("name", ["bf16", "noise"])
def test_a_bad_delta_leaves_the_old_model_whole(client, steps, tmp_path, name):
    """The one is updated in place, and the other loaded in full."""
    chain = shutil.copytree(steps[0].path.parent, tmp_path / "chain")
    pack = spec_reader.Pack(chain / "1.pack")
    offset = pack.frames[max(pack.tensors[name][2].values()) // spec_reader.FRAME + 1][0]
    follower = Follower(client, whole(steps[0]))
    follower.go_to(steps[0], chain / "0.pack", follows=False)
    flip(chain / "1.pack", offset + 20)
    with pytest.raises(Refused, match=r"1.pack: frame .* does not match its checksum") as refusal:
        follower.start(chain / "1.pack").run()
    assert refusal.value.errno == errno.EBADMSG
    follower.buffer.check()
    flip(chain / "1.pack", offset + 20)
    assert Way.UPDATED in follower.go_to(steps[1], chain / "1.pack").ways


def test_crafted_changes_that_are_sound_stay_in_their_frame(client, steps, tmp_path):
    """Their low bits are out of order, and the last mark names a position past the frame's end."""
    chain = shutil.copytree(steps[0].path.parent, tmp_path / "chain")
    pack = spec_reader.Pack(chain / "1.pack")
    for number, (offset, _) in enumerate(pack.frames[3:6], 3):
        count, low_bits = (
            int.from_bytes(pack.raw[offset + 8 : offset + 10], "little"),
            pack.raw[offset + 15],
        )
        marks = pack.raw[offset + 16 :][: (count + (32768 >> low_bits) + 31) // 32 * 4]
        bits = int.from_bytes(marks, "little")
        moved = (bits ^ 1 << bits.bit_length() - 1 | 1 << 8 * len(marks) - 1).to_bytes(
            len(marks), "little"
        )
        for at in range(len(marks) - 24, len(marks) + 8):
            craft_frame(chain / "1.pack", number, 16 + at, (moved + b"\xff" * 8)[at])
    found = []
    for allocator in "host", "plain":
        for first in "01":
            follower = Follower(client, matrix_of(steps[0]), allocator)
            follower.start(chain / f"{first}.pack", follows=False).run()
            follower.start(chain / "1.pack").run()
            follower.buffer.check_guards()
            found.append(follower.buffer.read().tobytes())
    assert len(set(found)) == 1


def test_a_gpu_writes_the_delta_that_the_processor_writes(client, steps, tmp_path):
    for allocator in "host", "plain":
        client("writer", tmp_path / allocator, 0)
        client("base", steps[0].path)
        for name, array in steps[1].arrays.items():
            buffer = Buffer(client, array.nbytes + 2 * MARGIN, allocator)
            buffer.expect(array, 256)
            buffer.upload_expected()
            client("source", name.encode(), buffer.number, 256, steps[1].dtypes[name], array.shape)
        client("finish")
    assert (tmp_path / "host").read_bytes() == (tmp_path / "plain").read_bytes()
    assert (tmp_path / "host").stat().st_size < steps[0].path.stat().st_size / 10
    run("diff", tmp_path / "plain", steps[1].source)
