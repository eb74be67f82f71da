"""ckptfs ls and cat, on plain paths and through a mount."""

import contextlib
import json
import os
import pty
import random
import shutil
import subprocess

import pytest
from support import CASES, CKPTFS, CORPUS, corpus_case, refusal, run, sha256

ONE = ("U8", [1], b"\x01")


def manifest(*args):
    return json.loads(run("ls", "--json", *args).stdout)


def on_terminal(*args, **environment):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment}
    with subprocess.Popen([CKPTFS, *args], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 65536):
                output += data
    os.close(ours)
    return output.decode().replace("\r\n", "\n")


def box_of(chunk):
    terms = zip(chunk["offsets"], chunk["sizes"], strict=True)
    return ",".join(f"{start}:{start + size}" for start, size in terms) or ":"


@pytest.mark.parametrize("case", CASES)
def test_corpus_lists_and_reads_alike_with_and_without_a_mount(case, mount):
    path, expected = corpus_case(case)
    point = mount(path)
    listed = manifest(path)
    assert listed == manifest(point) == json.loads((point / "manifest.json").read_text())
    assert run("ls", path).stdout == run("ls", point).stdout == (point / "summary").read_bytes()
    assert listed["format"] == expected["format"]
    assert listed["tensors"].keys() == expected["tensors"].keys()
    assert [tensor["id"] for tensor in listed["tensors"].values()] == list(
        range(len(listed["tensors"]))
    )
    for name, wanted in expected["tensors"].items():
        tensor = listed["tensors"][name]
        assert (tensor["dtype"], tensor["shape"]) == (wanted["dtype"], wanted["shape"])
        chunks = [chunk for chunk in wanted["chunks"] if 0 not in chunk["sizes"]]
        assert [chunk["file"] for chunk in tensor["chunks"]] == [box_of(c) for c in chunks]
    generator = random.Random(case)
    for name in generator.sample(sorted(expected["tensors"]), min(len(expected["tensors"]), 25)):
        wanted, file = expected["tensors"][name], listed["tensors"][name]["file"]
        chunk = generator.choice(wanted["chunks"])
        for source in path, point:
            assert sha256(run("cat", "--", source, file).stdout) == wanted["sha256"], name
        assert sha256(run("cat", "--", point, file, box_of(chunk)).stdout) == chunk["sha256"]
    for value in list(listed["values"].values())[:8]:
        text = (point / "values" / value["file"]).read_bytes()
        assert text == run("cat", path, value["file"]).stdout
        assert text == run("cat", point, value["file"]).stdout


def test_values_are_json():
    path, _ = corpus_case("pt_training")
    assert run("cat", path, "epoch").stdout == b"3\n"
    assert json.loads(run("cat", path, "optim.param_groups.0.betas").stdout) == [0.9, 0.999]
    assert "takes no BOX" in refusal("cat", path, "epoch", "0:1")


def test_summary(write_safetensors):
    tensors = {"w": ("BF16", [600, 2], bytes(2400)), "é\x1b[2J": ("F32", [], bytes(4))}
    assert run("ls", write_safetensors(tensors)).stdout.decode() == (
        "safetensors checkpoint: 2.40 kB in 2 tensors, 2 chunks\n"
        "\n"
        "TENSOR    DTYPE  SHAPE        SIZE  CHUNKS\n"
        "w         BF16   [600, 2]  2.40 kB       1\n"
        "é\\x1b[2J  F32    []            4 B       1\n"
    )


def test_only_a_terminal_gets_folding_and_colour(write_safetensors):
    tensors = {f"layers.{i}.experts.{j}.w": ONE for i in range(12) for j in range(4)}
    tensors |= {f"layers.{i}.gate": ONE for i in (1, 2, 5)}
    tensors |= {"layers.3.gate": ("I8", [1], b"\x01")}
    path = write_safetensors(tensors)
    rows = [line.split() for line in on_terminal("ls", path, NO_COLOR="1").splitlines()[3:]]
    assert [" ".join(row) for row in rows] == [
        "layers.{0..11}.experts.{0..3}.w U8 [1] 48 x 1 B 1",
        "layers.*.gate U8 [1] 3 x 1 B 1",
        "layers.3.gate I8 [1] 1 B 1",
    ]
    assert "\x1b[1mTENSOR" in on_terminal("ls", path)
    piped = run("ls", path).stdout.decode()
    assert on_terminal("ls", "--all", path, NO_COLOR="1") == piped
    assert all(name in piped for name in tensors)
    assert "garble the terminal" in on_terminal("cat", path, "layers.3.gate")


def test_ties_are_named_and_counted_once():
    path, _ = corpus_case("pt_tied")
    tensors = manifest(path)["tensors"]
    tied = {name: tensor["tied_to"] for name, tensor in tensors.items() if "tied_to" in tensor}
    assert tied
    summary = run("ls", path).stdout.decode()
    for name, first in tied.items():
        assert run("cat", path, name).stdout == run("cat", path, first).stdout
        assert f"= {first}\n" in summary
    (row,) = manifest(path.parent.parent)["checkpoints"]
    assert row["nbytes"] == sum(t["nbytes"] for name, t in tensors.items() if name not in tied)


def test_a_tree_lists_its_checkpoints_in_step_order(tmp_path, write_safetensors, mount):
    for step in 10, 9, 100:
        write_safetensors({"w": ("U8", [step], bytes(step))}, f"run/step{step}/model.safetensors")
    os.truncate(tmp_path / "run/step100/model.safetensors", 90)
    for tree in tmp_path / "run", mount(tmp_path / "run"):
        rows = manifest(tree)["checkpoints"]
        assert [row["path"] for row in rows] == [f"{tree}/step{n}" for n in (9, 10, 100)]
        assert [row.get("nbytes") for row in rows] == [9, 10, None]
        assert "truncated" in rows[2]["error"]
        lines = run("ls", tree).stdout.decode().splitlines()
        assert lines[1].split() == [f"{tree}/step9", "safetensors", "1", "9", "B"]
        assert "truncated" in lines[3]
        assert "truncated" in refusal("ls", tree / "step100")
    (tmp_path / "empty").mkdir()
    assert f"{tmp_path}/empty" in refusal("ls", tmp_path / "empty")


def test_a_missing_name_gets_suggestions():
    path = CORPUS / "st_hf_sharded" / "ckpt"
    assert "did you mean 'model.norm.weight'?" in refusal("cat", path, "model.nrom.weight")
    assert "did you mean 'model.embed_tokens.weight'?" in refusal("cat", path, "embed_tokens")
    assert "see 'ckptfs ls'" in refusal("cat", path, "zzzzzzzz")
    assert "tensor 'model.norm.weight'" in refusal("cat", path, "model.norm.weight", "0:9999")


def test_an_unknown_option_is_named():
    assert "unknown option '-j'" in refusal("ls", "-json", CORPUS)
    assert "unknown option '--jsno'" in refusal("ls", "--jsno", CORPUS)


def test_a_closed_pipe_is_quiet_and_a_full_disk_is_not(write_safetensors):
    path = write_safetensors({"w": ("U8", [20 << 20], bytes(20 << 20))})
    for command in ["cat", path, "w"], ["ls", path]:
        for restore in True, False:  # without it, SIGPIPE stays ignored, as Python has it
            reader, writer = os.pipe()
            os.close(reader)
            done = subprocess.run(
                [CKPTFS, *command],
                stdout=writer,
                stderr=subprocess.PIPE,
                restore_signals=restore,
                check=False,
            )
            os.close(writer)
            assert (done.returncode != 0, done.stderr) == (True, b"")
        with open("/dev/full", "wb") as full:
            done = subprocess.run(
                [CKPTFS, *command], stdout=full, stderr=subprocess.PIPE, check=False
            )
        assert (done.returncode, b"No space left" in done.stderr) == (2, True)


def test_options_of_a_mount_and_of_its_client_add_up(mount):
    path, _ = corpus_case("dcp_fsdp2_adam")
    first, second = ["select=model.*", "dtype=bf16"], ["--strip=model."]
    point = mount(path, *first)
    direct = [f"--{option}" for option in first] + second
    tensors = manifest(path, *direct)["tensors"]
    assert tensors == manifest(point, *second)["tensors"]
    for name in tensors:
        assert run("cat", point, name, *second).stdout == run("cat", path, name, *direct).stdout


def test_damage_is_named_through_a_mount_and_spares_other_tensors(tmp_path, mount):
    path, expected = corpus_case("dcp_single")
    shard = (path / "__0_0.distcp").read_bytes()
    (tmp_path / "__0_0.distcp").write_bytes(shard.replace(b"_rebuild", b"_garbage", 1))
    shutil.copyfile(path / ".metadata", tmp_path / ".metadata")
    point = mount(tmp_path)
    message = refusal("cat", point, "model.embed.weight")
    assert "__0_0.distcp: tensor 'model.embed.weight'" in message
    for name in expected["tensors"].keys() - {"model.embed.weight"}:
        assert sha256(run("cat", point, name).stdout) == expected["tensors"][name]["sha256"]


def test_a_copy_of_a_mount_is_not_taken_for_one(tmp_path, mount):
    point = mount(corpus_case("st_single")[0])
    for name in ".data", "manifest.json":
        shutil.copyfile(point / name, tmp_path / name)
    assert str(tmp_path) in refusal("ls", tmp_path)
