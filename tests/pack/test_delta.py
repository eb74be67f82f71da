"""A delta keeps every bit, as ckptfs and an independent reader both find, or else says why not."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from pack import spec_reader
from pack.helpers import craft_frame, flip, rewrite, save_folder, saved
from pack.spec_reader import CHANGES, checksum
from pack.steps import as_bytes, new_tensor, next_step, write_step
from support import corpus_case, refusal, run, sha256

DTYPES = ["BF16", "F16", "F32", "F64", "C128", "F8_E4M3", "I64", "U8", "BOOL", "F4", "F6_E2M3"]
FIXTURES = Path(__file__).parent / "fixtures"


def flattened(path):
    """All of a checkpoint, passed through ckptfs's reader."""
    done = run("pack", path, "/dev/stdout")
    (copy := path.with_name("flat.tmp")).write_bytes(done.stdout)
    assert not spec_reader.Pack(copy).reference
    return spec_reader.read(copy)[0]


def pack_step(folder, name, tensors, base=None, *flags):
    source = write_step(folder / "source.safetensors", tensors)
    run("pack", source, folder / name, *(["--base", folder / base] if base else []), *flags)
    source.unlink()
    return folder / name


@pytest.fixture
def steps():
    random = np.random.default_rng(0)
    first = {"w": new_tensor(random, "BF16", [600, 700]), "b": new_tensor(random, "F32", [700])}
    return [first, second := next_step(random, first), next_step(random, second)]


@pytest.fixture
def chain(tmp_path, steps):
    (folder := tmp_path / "run").mkdir()
    for n, step in enumerate(steps):
        pack_step(folder, f"{n}.pack", step, n and f"{n - 1}.pack")
    return folder


def random_tensor(random):
    shape = [int(random.integers(1, 300)), 4 * int(random.integers(1, 100))]
    return new_tensor(random, str(random.choice(DTYPES + ["BF16"] * 4)), shape)


@pytest.mark.parametrize("seed", range(12))
def test_random_chains(tmp_path, seed):
    random = np.random.default_rng(seed)
    tensors = {f"t{n}": random_tensor(random) for n in range(6)}
    tensors |= {"scalar": new_tensor(random, "F32", []), "empty": new_tensor(random, "BF16", [0])}
    first = seed % 3 and pack_step(tmp_path, "0", tensors, None, *["--compress"][: seed % 3 - 1])
    known = {(first or write_step(tmp_path / "0", tensors)).name: as_bytes(tensors)}
    flags, codecs = [], set()
    for n in range(1, 7):
        tensors = next_step(random, tensors, random.choice([0, 0.002, 0.02, 0.02, 0.3, 1]))
        if random.random() < 0.3:
            tensors.pop(f"t{random.integers(1, 8)}", None)
            tensors[f"t{random.integers(8)}"] = random_tensor(random)
        if random.random() < 0.3:
            flags = ["--ways", random.integers(1, 4), "--split", "t*=0"]
            flags[2:2] = ["--split", "t0=1"] * (spec_reader.bits_of(tensors["t0"][0]) >= 8)
        elif spec_reader.bits_of(tensors["t0"][0]) < 8:
            flags = []
        pack = pack_step(tmp_path, f"{n}", tensors, f"{n - 1}", *flags)
        known[pack.name] = as_bytes(tensors)
        assert spec_reader.read(pack, lambda path: [known[path.name]])[0] == known[pack.name]
        assert flattened(pack) == known[pack.name]
        codecs.update(spec_reader.Pack(pack, lambda path: [known[path.name]]).codecs)
        full = pack_step(tmp_path, "full", tensors, None, "--compress", *flags)
        assert pack.stat().st_size <= full.stat().st_size + 4096
    assert CHANGES in codecs
    run("verify", pack)


@pytest.mark.parametrize("case", ["dcp_2d_mesh", "dcp_zstd", "pt_views", "st_hf_sharded"])
def test_a_base_of_any_format(tmp_path, case):
    source, expected = corpus_case(case)
    run("pack", source, tmp_path / "delta", "--base", source)
    found = flattened(tmp_path / "delta")
    assert {n: sha256(it[2]) for n, it in found.items()} == {
        n: it["sha256"] for n, it in expected["tensors"].items()
    }
    assert CHANGES in spec_reader.Pack(tmp_path / "delta", lambda _: [found]).codecs


def test_the_fixtures_keep_opening(tmp_path):
    shutil.copytree(FIXTURES / "chain", tmp_path / "chain")
    found = flattened(tmp_path / "chain" / "2.pack")
    assert found == spec_reader.read(FIXTURES / "chain" / "2.pack")[0]
    assert found == flattened(tmp_path / "chain" / "2.safetensors")


@pytest.mark.parametrize(("share", "most"), [(0.002, 3), (0.02, 1.6), (0.04, 1.4)])
def test_bytes_for_each_changed_element(tmp_path, share, most):
    random = np.random.default_rng(1)
    before = {"w": new_tensor(random, "BF16", [4096, 2000])}
    after = next_step(random, before, share)
    write_step(tmp_path / "base", before)
    delta = pack_step(tmp_path, "delta", after, "base")
    changed = np.count_nonzero(before["w"][2] != after["w"][2])
    assert delta.stat().st_size - 8192 < most * changed


def test_ls_shows_the_chain(chain, steps):
    listed = json.loads(run("ls", "--json", chain / "2.pack").stdout)["chain"]
    assert [it["path"] for it in listed] == [str(chain / f"{n}.pack") for n in (2, 1, 0)]
    assert [it["file_bytes"] for it in listed] == [Path(it["path"]).stat().st_size for it in listed]
    pairs = [(steps[1][name][2], it[2]) for name, it in steps[2].items()]
    share = sum(a[a != b].nbytes for a, b in pairs) / sum(a.nbytes for a, _ in pairs)
    assert listed[0]["changed"] == pytest.approx(share, abs=1e-6)
    assert f"{share:.2%}" in run("ls", chain / "2.pack").stdout.decode()


def test_it_opens_like_any_checkpoint(chain, steps, tmp_path, mount):
    want, matrix = write_step(tmp_path / "want", steps[2]), steps[2]["w"][2].reshape(600, 700)
    run("diff", chain / "2.pack", want)
    run("diff", chain / "1.pack", want, status=1)
    run("export", chain / "2.pack", tmp_path / "exported")
    run("diff", tmp_path / "exported", want)
    folder = mount(chain) / "2.pack"
    assert (folder / "tensors" / "w").read_bytes() == matrix.tobytes()
    assert (folder / "chunks/w/5:590,33:34").read_bytes() == matrix[5:590, 33:34].tobytes()


def test_a_run_can_be_moved_and_linked_to(chain, steps, tmp_path):
    (moved := tmp_path / "else" / "where").parent.mkdir()
    chain.rename(moved)
    (tmp_path / "latest").symlink_to(moved / "2.pack")
    assert flattened(moved / "2.pack") == flattened(tmp_path / "latest") == as_bytes(steps[2])
    # A delta on a link names the target, so the link may move on.
    pack_step(tmp_path, "3.pack", steps[1], "latest")
    (tmp_path / "latest").unlink()
    assert flattened(tmp_path / "3.pack") == as_bytes(steps[1])


def test_a_base_is_recognised_by_its_content(chain, steps):
    (chain / "0.pack").unlink()
    write_step(chain / "1.pack", steps[1])
    assert flattened(chain / "2.pack") == as_bytes(steps[2])


@pytest.mark.parametrize("kind", ["pack", "safetensors"])
def test_a_base_that_differs_in_one_bit_is_refused(chain, steps, kind):
    steps[0]["w"][2][300_000] ^= 1
    other = write_step(chain / "x", steps[0])
    (pack_step(chain, "y", steps[0]) if kind == "pack" else other).rename(chain / "0.pack")
    message = refusal("cat", chain / "2.pack", "w")
    assert f"1.pack: its base, {chain}/0.pack, is damaged or is not the one" in message
    assert "tensor 'w'" in message


def test_missing_unfitting_and_damaged_bases(chain, steps):
    for name, offset in ("0.pack", 100_000), ("1.pack", 4200):
        flip(chain / name, offset)
        assert f"{name}: frame" in refusal("cat", chain / "2.pack", "w")
        run("verify", chain / "2.pack", status=1)
        flip(chain / name, offset)
    write_step(chain / "0.pack", {"w": ("BF16", [700, 600], steps[0]["w"][2])})
    assert "1.pack: tensor 'w': " in refusal("ls", chain / "2.pack")
    (chain / "0.pack").unlink()
    assert f"1.pack: its base is missing: {chain}/0.pack" in refusal("ls", chain / "2.pack")


def test_a_loop_is_refused(chain):
    shutil.copy(chain / "2.pack", chain / "0.pack")
    assert "its chain of bases leads back to it" in refusal("ls", chain / "2.pack")


def point(pack, reference):
    data = bytearray(pack.read_bytes())
    data[128 : 128 + len(reference)] = reference
    pack.write_bytes(data)

    def change(trailer, _):
        struct.pack_into("<I", trailer, 28, len(reference))
        struct.pack_into("<Q", trailer, 72, checksum(reference))

    rewrite(pack, change)


@pytest.mark.parametrize(
    "form", ["{}/1.pack", "./1.pack", "a/../1.pack", "", "..", "../" * 99 + "a"]
)
def test_only_a_plain_relative_path_is_followed(chain, form):
    point(chain / "2.pack", form.format(chain).encode())
    assert "is no relative path that can be followed" in refusal("ls", chain / "2.pack")


def test_the_length_of_a_chain_is_limited(tmp_path):
    random = np.random.default_rng(2)
    tensors = {"w": new_tensor(random, "BF16", [9000])}
    for n in range(65):
        pack_step(tmp_path, f"{n}", tensors := next_step(random, tensors), n and f"{n - 1}")
    assert flattened(tmp_path / "64") == as_bytes(tensors)
    assert "at most 64 deltas" in refusal(
        "pack", tmp_path / "64", tmp_path / "65", "--base", tmp_path / "64"
    )
    (tmp_path / "0").rename(tmp_path / "root")
    run("pack", tmp_path / "root", tmp_path / "0", "--base", tmp_path / "root")
    assert "past the limit of 64 deltas" in refusal("ls", tmp_path / "64")


def test_a_chain_that_keeps_changing_its_layout_begins_anew(tmp_path, steps):
    references = []
    for n in range(12):
        flags = ["--ways", 2, "--split", f"w={n % 2}"]
        pack = pack_step(tmp_path, f"{n}", steps[n % 3], n and f"{n - 1}", *flags)
        references.append(bool(pack.read_bytes()[12] & 4))
    assert references == [False] + [True] * 9 + [False, True]
    assert flattened(tmp_path / "9") == as_bytes(steps[0])


def test_no_base_is_overwritten(chain, steps):
    other, before = write_step(chain / "other", steps[2]), (chain / "1.pack").read_bytes()
    assert f"needed as the base of {chain}/2.pack" in refusal("pack", other, chain / "1.pack")
    assert "needed as the base" in refusal(
        "pack", other, chain / "0.pack", "--base", chain / "2.pack"
    )
    assert "what it replaces" in refusal(
        "pack", other, chain / "2.pack", "--base", chain / "2.pack"
    )
    assert (chain / "1.pack").read_bytes() == before
    run("pack", other, chain / "2.pack", "--base", chain / "0.pack")
    run("pack", other, chain / "1.pack")


def test_no_file_of_a_folder_that_is_a_base_is_overwritten(tmp_path, steps):
    (tmp_path / "model").mkdir()
    weights = write_step(tmp_path / "model" / "model.safetensors", steps[0])
    delta = pack_step(tmp_path, "1.pack", steps[1], "model")
    assert "needed as the base" in refusal("pack", write_step(tmp_path / "x", steps[2]), weights)
    save_folder(tmp_path / "parts", 1, 2)
    run("pack", tmp_path / "parts", delta, "--base", tmp_path / "parts")
    with pytest.raises(AssertionError, match="needed as the base"):
        save_folder(tmp_path / "parts", 2, 2)
    assert flattened(delta) == saved(1, 2)[0]


@pytest.mark.parametrize(("at", "byte"), [(8, 0), (10, 0), (12, 99), (14, 3), (15, 15), (16, 0xFF)])
def test_a_crafted_frame_is_an_error(chain, at, byte):
    craft_frame(chain / "1.pack", 2, at, byte)
    assert "1.pack: frame 2 at" in refusal("cat", chain / "1.pack", "w")
