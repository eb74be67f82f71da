"""What `verify` admits to, and what `pack` and `export` refuse to pass on."""

import os
import random
import re
import struct

import pytest
from formats.craft import (
    Chunk,
    contents,
    dcp,
    raw_safetensors,
    safetensors,
    tensor,
    torch_zip,
    write,
)
from pack.helpers import flip
from support import CASES, corpus_case, refusal, run

COMMANDS = pytest.mark.parametrize("command", ["pack", "export"])
BIG, SMALL = random.Random(0).randbytes(9_000_001), b"small one"


def torch_file():
    root = {"big": tensor([len(BIG)]), "small": tensor([len(SMALL)], key="1"), "step": 1234567}
    return {"model.pt": torch_zip(root, BIG, SMALL)}


def spoil(file, data, at=0):
    status = file.stat()
    flip(file, file.read_bytes().index(data) + at)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@COMMANDS
@pytest.mark.parametrize("at", [0, 16384, 4 << 20, 5_000_000, len(BIG) - 1])
def test_damage_is_not_passed_on(tmp_path, command, at):
    source = write(tmp_path, torch_file()) / "model.pt"
    spoil(source, BIG[:64], at)
    message = refusal(command, source, tmp_path / "out")
    assert re.search("model.pt: tensor 'big': .* fails its CRC check", message)
    assert os.listdir(tmp_path) == ["model.pt"]
    run(command, source, tmp_path / "out", "--exclude=big")
    assert contents(tmp_path / "out") == {"small": SMALL}


@COMMANDS
def test_a_damaged_value_or_dcp_item_is_not_passed_on(tmp_path, command):
    spoil(write(tmp_path, torch_file()) / "model.pt", struct.pack("<q", 1234567))
    assert "'data.pkl' fails its CRC" in refusal(command, tmp_path / "model.pt", tmp_path / "out")
    folder = write(tmp_path / "dcp", dcp(80, Chunk(0, 40), Chunk(40, 40)))
    spoil(folder / "__0_0.distcp", bytes(range(40, 80)))
    assert "tensor 'w': the zip member 'data/0'" in refusal(command, folder, tmp_path / "out")


@pytest.mark.parametrize("command", ["pack", "export", "verify"])
@pytest.mark.parametrize("io", ["buffered", "direct"])
def test_the_check_reads_little_again(tmp_path, command, io):
    def bytes_read():
        with open("/proc/self/io") as counts:  # those of finished children count too
            return int(counts.readline().split()[1])

    source = write(tmp_path, torch_file()) / "model.pt"
    before = bytes_read()
    run(command, source, *[tmp_path / "out"] * (command != "verify"), f"--io={io}")
    assert bytes_read() - before < 1.3 * len(BIG)


def floats(code, dtype, *values):
    data = struct.pack(f"<{len(values)}{code}", *values)
    entry = {"dtype": dtype, "shape": [len(values)], "data_offsets": [0, len(data)]}
    return {"model.safetensors": raw_safetensors({"model.w": entry}, data)}


@COMMANDS
@pytest.mark.parametrize(
    ("code", "stored", "dtype", "fits", "overflows"),
    [
        ("f", "F32", "f16", 65519.0, -65520.0),
        ("f", "F32", "bf16", 3.39e38, 3.4e38),
        ("d", "F64", "f32", 3.4e38, 1e39),
        ("d", "F64", "f16", -65519.99, 1e300),
        ("H", "BF16", "f16", 0x477F, 0x4780),
    ],
)
def test_a_finite_value_never_becomes_infinite(
    tmp_path, command, code, stored, dtype, fits, overflows
):
    special = [0x7F80, 0xFF80, 0x7FC0] if code == "H" else [*map(float, ["inf", "-inf", "nan"])]
    good = [*special, *[fits] * 5000]
    run(
        command,
        write(tmp_path / "good", floats(code, stored, *good)),
        tmp_path / "ok",
        "--dtype",
        dtype,
    )
    for at in 1, 2500, len(good):
        source = write(tmp_path / "bad", floats(code, stored, *good[:at], overflows, *good[at:]))
        arguments = command, source, tmp_path / "out", "--dtype", dtype, "--strip=model."
        assert re.search(r"tensor 'model\.w': .*infinite.*keep", refusal(*arguments))
        assert not (tmp_path / "out").exists()
    run(*arguments, "--keep=model.w")
    run("cat", source, "model.w", "--dtype", dtype)


@COMMANDS
@pytest.mark.parametrize("io", ["buffered", "direct"])
def test_nor_one_of_a_compressed_pack_or_a_delta(tmp_path, command, io):
    """From the page cache, their frames are decoded straight into the output."""
    values = [1 + n / 50_000 for n in range(50_000)]
    for step, flags in enumerate([[], ["--base", tmp_path / "0.pack"]]):
        values[20_000] = 1e6 + step
        source = write(tmp_path / f"{step}", floats("f", "F32", *values))
        run("pack", source, pack := tmp_path / f"{step}.pack", "--compress", *flags)
        pack.read_bytes()
        message = refusal(command, pack, tmp_path / "out", "--dtype=f16", f"--io={io}")
        assert re.search(r"tensor 'model\.w': .*infinite", message)


def verify(path, status=0):
    return run("verify", path, status=status).stdout.decode().replace(f"{path}", "PATH")


@pytest.mark.parametrize("case", CASES)
def test_verify_says_what_it_cannot_check(case):
    report = verify(corpus_case(case)[0])
    bare = case.startswith("st_") or case in (
        "pt_legacy",
        "dcp_safetensors_items",
        "dcp_hf_distributed",
    )
    assert ("a changed value would not show" in report) == bare
    assert ("how many ranks" in report) == (case in ("dcp_rank_metadata", "dcp_hf_distributed"))


def test_verify_says_what_a_mount_hides(mount):
    assert verify(mount(corpus_case("dcp_single")[0])).splitlines() == [
        "unchecked: PATH: a mount shows no checksums of its source, so verify that instead",
        "PATH: ok",
    ]


def test_verify_says_what_it_skipped(tmp_path):
    files = {"a/pytorch_model.bin": torch_zip({}), "a/config.json": b"{}", "a/optimizer.bak": b"?"}
    write(tmp_path, files | {".hidden/model.pt": b"", "b/x.gguf.txt": b"?"})
    (tmp_path / "latest").symlink_to("gone")
    assert sorted(verify(tmp_path).splitlines()) == [
        "PATH/a: ok",
        "skipped: PATH/.hidden: not part of a checkpoint",
        "skipped: PATH/a/optimizer.bak: not part of a checkpoint",
        "skipped: PATH/b/x.gguf.txt: not part of a checkpoint",
        "skipped: PATH/latest: No such file or directory",
    ]
    (tmp_path / "loop").symlink_to("loop")
    assert "skipped: PATH/loop: Too many levels" in verify(tmp_path, status=2)


@pytest.mark.parametrize(
    ("pattern", "numbers", "missing"),
    [
        ("shard-{:05}-model-00001-of-00001.safetensors", [1, 3], 2),
        ("shard-{:05}-model-00001-of-00001.safetensors", [2, 3], 1),
        ("shard-00001-model-{:05}-of-00003.safetensors", [1, 2], 3),
        ("pytorch_model-{:05}-of-00003.bin", [1, 2], 3),
        ("model-{:05}-of-00002.pt", [0, 1], None),
        ("optim_world_size_3_rank_{}.pt", [0, 1], 2),
        ("rng_state_{}.pth", [1, 2], 0),
        ("consolidated.{:02}.pth", [0, 2], 1),
        ("bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt", [0, 2], 1),
        ("mp_rank_{:02}/model_optim_rng.pt", [0, 1, 3], 2),
        ("state_rank{}.pt", [0, 2], 1),
        ("state_rank{}.pt", range(12), None),
        ("lora_rank_{}.pt", [8, 16], None),
        ("step{}.pt", [0, 100], None),
        ("model_{}.safetensors", [0, 1, 3], 2),
        ("model-{:05}.safetensors", [2, 3], 1),
        ("model-{:05}.safetensors", range(1, 12), None),
        ("model-rank-0-part-{}.safetensors", [0, 2], 1),
        ("model_v{}.safetensors", [3], None),
    ],
)
def test_verify_sees_a_gap_in_numbered_files(tmp_path, pattern, numbers, missing):
    for number in numbers:
        data = safetensors({f"w{number}": b"1"}) if "safetensors" in pattern else torch_zip({})
        write(tmp_path, {pattern.format(number): data})
    report = verify(tmp_path, status=missing is not None)
    if missing is not None:
        assert f"damaged: PATH: number {missing} is missing from the files like" in report
        assert "PATH: FAILED" in report


def test_steps_in_one_folder_may_have_gaps(tmp_path):
    write(tmp_path, {f"step{n}.safetensors": safetensors({"w": bytes([n])}) for n in (100, 200)})
    assert verify(tmp_path).count(": ok") == 2


def test_verify_reads_every_ranks_copy(tmp_path):
    def save(rank):
        data = f"__{rank}_0.distcp"
        item = torch_zip(tensor([200], count=100_000), BIG[:100_000])
        files = dcp(200, Chunk(0, 200, item, data))
        write(tmp_path, {data: files[data], f"__{rank}.metadata": files[".metadata"]})

    for rank in 0, 2:
        save(rank)
    assert "number 1 is missing from the files like __0.metadata" in verify(tmp_path, status=1)
    save(1)
    verify(tmp_path)
    spoil(tmp_path / "__2_0.distcp", BIG[:64])
    assert "damaged: PATH/__2_0.distcp: tensor 'w'" in verify(tmp_path, status=1)
