"""Damaged packs, and `ckptfs verify` on every format."""

import os
import re
import shutil
import struct

import pytest
from pack import spec_reader
from pack.helpers import craft_frame, flip, rewrite, save_folder, weights, write_safetensors
from support import CASES, corpus_case, refusal, run

TENSORS = {name: ("BF16", [4, 32768], weights(n, 131072)) for n, name in enumerate("abcde")}


def make_pack(tmp_path, *flags):
    source = write_safetensors(tmp_path / "source", TENSORS)
    run("pack", source, tmp_path / "a.pack", *flags)
    source.unlink()
    return tmp_path / "a.pack"


@pytest.fixture(params=[[], ["--compress"]], ids=["plain", "compressed"])
def pack(request, tmp_path):
    return make_pack(tmp_path, *request.param)


def damage_report(path):
    return run("verify", path, status=1).stdout.decode()


@pytest.mark.parametrize("case", CASES)
def test_corpus_is_sound(case):
    path = corpus_case(case)[0]
    assert f"{path}: ok\n" in run("verify", path).stdout.decode()


def test_each_damaged_tensor_is_named(pack):
    frames = spec_reader.Pack(pack).frames
    for number in (5, 6, 19):
        flip(pack, frames[number][0] + 100)
    named = re.findall(r"damaged: tensor '(\w)': (\S+): frame (\d+)", damage_report(pack))
    assert named == [("b", str(pack), "5"), ("e", str(pack), "19")]


def test_damage_shows_through_a_mount(pack, mount):
    flip(pack, spec_reader.Pack(pack).frames[5][0])
    point = mount(pack)
    with pytest.raises(OSError, match=r"Input/output error|Bad message"):
        (point / "tensors" / "b").read_bytes()
    assert (point / "tensors" / "a").read_bytes() == TENSORS["a"][2]
    assert re.findall(r"tensor '(\w)'", damage_report(point)) == ["b"]


def test_a_slice_checks_only_its_own_frames(pack):
    flip(pack, spec_reader.Pack(pack).frames[5][0])
    assert "its checksum, while reading tensor 'b'" in refusal("cat", pack, "b", "1:2")
    assert "while reading tensors 'a' to 'e'" in refusal("load", pack, "--device", "cpu")
    assert run("cat", pack, "b", "2:").stdout == TENSORS["b"][2][131072:]


def test_misplaced_frames_are_caught(tmp_path):
    def swap_checksums(_, index):
        index[0:8], index[16:24] = index[16:24], index[0:8]

    pack = make_pack(tmp_path)
    data = bytearray(pack.read_bytes())
    first, second = slice(4096, 69632), slice(69632, 135168)
    data[first], data[second] = data[second], data[first]
    pack.write_bytes(data)
    rewrite(pack, swap_checksums)
    assert "frame 0 at byte 4096 does not match" in damage_report(pack)


def set_header(offset, layout, value):
    return lambda header, _: struct.pack_into(layout, header, offset, value)


def set_index(offset, layout, value):
    return lambda _, index: struct.pack_into(layout, index, offset, value)


ENTRIES = 20 * 16


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (set_header(8, "<I", 3), "needs a newer ckptfs"),
        (set_header(12, "<I", 1 << 31), "needs a newer ckptfs"),
        (set_header(32, "<Q", 1 << 60), "past the limit"),
        (set_header(32, "<Q", 1 << 40), "ends in the middle"),
        (set_header(32, "<Q", 4097), "impossible"),
        (set_index(8, "<I", 1 << 30), "impossible place"),
        (set_index(13, "<B", 0x70), "impossible place, length or codec"),
        (set_header(40, "<Q", 4096), "too long"),
        (set_index(24, "<I", 4096), "impossible place"),
        (set_index(ENTRIES + 4, "<I", 1 << 31), "ends in the middle"),
        (set_index(ENTRIES + 13, "4s", b"BF17"), "unknown dtype"),
        (set_index(ENTRIES + 17, "<I", 17), "too many dimensions"),
        (set_index(ENTRIES + 21, "<Q", 1 << 62), "overflows"),
        (set_index(ENTRIES + 21, "<Q", 5), "leave a hole"),
        (set_index(ENTRIES + 41, "<Q", 1), "outside its shape"),
        (set_index(ENTRIES + 73, "<Q", 1 << 63), "past the end"),
    ],
)
def test_malformed_packs_are_refused(pack, change, cause):
    rewrite(pack, change)
    message = refusal("cat", pack, "a")
    assert cause in message
    assert str(pack) in message


# The width, extra bits, low flag, count, each count of asks, and a code in the first two rounds.
RANK_FAULTS = [(0, 3), (0, 1), (1, 5), (1, 1), (2, 1), (4, 1), (5, 0), (6, 1), (21, 0xFF)]
RANK_FAULTS += [(23, 0xFF), (25, 0xFF), (27, 0xFF), (32 + 32768, 0xFF), (32 + 40960, 0xFF)]


@pytest.mark.parametrize(("at", "byte"), RANK_FAULTS)
def test_malformed_ranks_are_refused(at, byte, tmp_path):
    pack = make_pack(tmp_path, "--compress")
    craft_frame(pack, 0, at, byte)
    assert "frame 0 at byte 4096 cannot be decompressed" in refusal("cat", pack, "a")


@pytest.mark.parametrize(("at", "byte"), [(0, 3), (0, 4), (2, 0xFF), (4, 1), (5, 0)])
def test_malformed_planes_are_refused(at, byte, tmp_path):
    source = write_safetensors(tmp_path / "source", {"a": ("I16", [32768], b"\1\0\2\0" * 16384)})
    run("pack", source, tmp_path / "a.pack", "--compress")
    craft_frame(tmp_path / "a.pack", 0, at, byte)
    assert "cannot be decompressed" in refusal("cat", tmp_path / "a.pack", "a")


@pytest.mark.parametrize("change", [-4096, -1, 1])
def test_a_pack_of_another_length_is_refused(pack, change):
    os.truncate(pack, pack.stat().st_size + change)
    assert "truncated, or damaged at its end" in refusal("ls", pack)


def test_optional_additions_are_ignored(pack):
    def add(header, index):
        header[28:32], header[64:120] = b"x" * 4, b"y" * 56
        index += b"something new"

    rewrite(pack, add)
    assert run("cat", pack, "e").stdout == TENSORS["e"][2]


def test_a_tree_goes_on_past_damage(tmp_path):
    tree = tmp_path / "run"
    for step, case in [(9, "dcp_shard1"), (10, "st_hf_sharded"), (11, "dcp_single")]:
        shutil.copytree(corpus_case(case)[0], tree / f"step{step}")
    flip(make_pack(tree), 1)
    os.truncate(tree / "step9" / "__2_0.distcp", 100)
    (tree / "step10" / "model-00002-of-00003.safetensors").unlink()
    report = damage_report(tree)
    verdicts = re.findall(r"^\S+/(\S+): (ok|FAILED)$", report, re.MULTILINE)
    assert verdicts == [
        *((name, "FAILED") for name in ("a.pack", "step9", "step10")),
        ("step11", "ok"),
    ]
    assert "__2_0.distcp" in report
    assert "model-00002-of-00003.safetensors" in report


def test_what_cannot_be_checked_is_not_called_sound(pack):
    rewrite(pack, set_header(8, "<I", 3))
    done = run("verify", pack, status=2)
    assert (done.stdout, b"needs a newer ckptfs" in done.stderr) == (b"", True)


@pytest.mark.parametrize("case", ["pt_tied", "dcp_single"])
def test_zip_checksums_are_checked(case, tmp_path):
    source, expected = corpus_case(case)
    name = max(expected["tensors"], key=lambda n: expected["tensors"][n]["shape"])
    data = run("cat", source, name).stdout
    copy = shutil.copytree(source if source.is_dir() else source.parent, tmp_path / "copy")
    file = next(path for path in copy.iterdir() if data in path.read_bytes())
    flip(file, file.read_bytes().index(data))
    report = damage_report(copy)
    assert f"'{name}'" in report
    assert str(file) in report


def test_a_steps_own_files_are_not_called_skipped(tmp_path):
    save_folder(tmp_path, 7, 2)
    (tmp_path / "saver-0000000000000007.json").write_text("{}")
    assert run("verify", tmp_path).stdout.decode() == f"{tmp_path}: ok\n"
    part = min(tmp_path.glob("part-*"))
    part.write_bytes(part.read_bytes()[:-1])
    output = run("verify", tmp_path, status=1).stdout.decode()
    assert f"damaged: {part}: truncated" in output
    assert "skipped" not in output
