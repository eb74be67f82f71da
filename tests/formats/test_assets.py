"""Which of a folder's other files travel with its weights, and to whom."""

import json
import os
import stat
import struct

import pytest
from formats.craft import contents, index, manifest, safetensors, write
from mount.kit import filled, save_indexed
from pack.helpers import rewrite
from support import refusal, run

WEIGHTS = {"model.safetensors": safetensors({"w": b"1"})}
MODEL = WEIGHTS | {"config.json": b"{}"}


def dumps(value):
    return json.dumps(value).encode()


def assets(source, *options):
    return sorted(manifest(source, *options)["assets"])


def files(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


NEEDED = {
    "config.json": b'{"limit": Infinity, "text": {"auto_map": {"AutoModel": "net.Net"}},'
    b'"custom_pipelines": {"a": {"impl": "pipe.Pipe", "pt": ["train.Not"]}},'
    b'"configuration_files": ["config.4.0.json"]}',
    "config.4.0.json": b"{}",
    "tokenizer_config.json": dumps({"auto_map": {"AutoTokenizer": ["org/repo--tok.Tok", None]}}),
    "tok.py": b"""MERGES = 'pairs.bin'\r
KEYS = 'keys.json'
FILES: dict[str, str] = {
    'vocab_file': "words.tiktoken",  # not 'keys.json'
    'merges_file': MERGES,
}
class Tok:
    vocab_files_names = FILES
    secret = open("keys.json")
""",
    "pairs.bin": b"a b\n",
    "words.tiktoken": b"a 1\n",
    "pipe.py": b"",
    "net.py": b"import train\r\nif x:\r\n    from .layers import A\r\nfrom .ops.fast import f\r\n",
    "layers.py": b"from .net import Net\nfrom . import (\n  one,  # not train\n  two as b)\n",
    "one.py": b"",
    "two.py": b"",
    "ops/__init__.py": b"",
    "ops/fast.py": b"from ..shared import x\nfrom ...outside import y\n",
    "shared.py": b"",
    "additional_chat_templates/tool_use.jinja": b"tools",
    "qformer_tokenizer/vocab.txt": b"a",
    "modules.json": dumps(
        [{"path": "", "type": "own.Module"}, {"path": "./1_Router/"}, {"path": "2_Absent"}]
    ),
    "own.py": b"",
    "1_Router/router_config.json": dumps({"types": {"query_0_Dense": "a.Dense"}}),
    "1_Router/query_0_Dense/config.json": b'{"dense": 1}',
    "1_Router/query_0_Dense/model.safetensors": safetensors({"linear": b"2"}),
}
STRAYS = [
    "secrets.py",
    "keys.json",
    "train.py",
    "s3_config.json",
    "README.md",
    "ops/slow.py",
    "logs/config.json",
    "additional_chat_templates/notes.txt",
    "1_Router/query_0_Dense/pytorch_model.bin",
    "../outside.py",
    "../tokenizer.json",
]


@pytest.mark.parametrize("through", ["export", "pack", "mount", "a pack's mount", "the library"])
def test_a_model_arrives_whole_and_alone(tmp_path, mount, through):
    source = write(tmp_path / "run/model", WEIGHTS | NEEDED | dict.fromkeys(STRAYS, b"stray"))
    if "pack" in through:
        run("pack", source, tmp_path / "a.pack")
        source = tmp_path / "a.pack"
    if "mount" in through:
        arrived = files(mount(source) / "safetensors")
    else:
        run("export", mount(source) if through == "the library" else source, tmp_path / "out")
        arrived = files(tmp_path / "out")
    assert set(arrived) - set(NEEDED) == {"model.safetensors", "model.safetensors.index.json"}
    assert {name: arrived.get(name) for name in NEEDED} == NEEDED


def test_the_commands_say_what_they_took_and_left(tmp_path):
    extra = {"additional_chat_templates/a.jinja": b"", "notes\x1b.txt": b"", "modules.json": b"[{"}
    source = write(tmp_path / "model", MODEL | extra)
    (source / "tokenizer.json").symlink_to("nowhere")
    assert b"additional_chat_templates/a.jinja" in run("ls", source).stdout
    for command in "export", "pack":
        took, left, *notes = run(command, source, tmp_path / command).stderr.decode().splitlines()
        taken = "config.json, modules.json, additional_chat_templates/a.jinja"
        assert took == f"ckptfs: took from {source}/: {taken}"
        assert left.startswith(f"ckptfs: left in {source}/: notes\\x1b.txt")
        assert f"{source}/tokenizer.json: No such file" in notes[0]
        assert f"{source}/modules.json: bad JSON" in notes[1]
        bare = write(tmp_path / "bare", WEIGHTS)
        assert b"no config.json" in run(command, bare, tmp_path / f"bare.{command}").stderr


@pytest.mark.parametrize(
    "config", [None, "config.json", "adapter_config.json", "huggingface/config.json"]
)
def test_only_a_folder_without_a_config_borrows(tmp_path, config):
    write(tmp_path, {"config.json": b"{}", "tokenizer.json": b"{}", "secrets.py": b""})
    step = write(tmp_path / "step", WEIGHTS | ({config: b"{}"} if config else {}))
    expected = [os.path.basename(config)] if config else ["config.json", "tokenizer.json"]
    assert assets(step) == expected


def test_a_crowded_folder_lends_the_same(tmp_path):
    write(tmp_path, NEEDED | {f"log{i}": b"" for i in range(600)})
    write(tmp_path, {"step/model.safetensors": WEIGHTS["model.safetensors"]} | WEIGHTS)
    assert assets(tmp_path / "step") == sorted([*NEEDED])
    assert assets(tmp_path / "model.safetensors") == sorted([*NEEDED])


@pytest.mark.parametrize("path", ["../other", "{}/other", "1/../../other"])
def test_a_config_cannot_name_what_lies_outside(tmp_path, path):
    write(tmp_path / "other", {"config.json": b"{}", "code.py": b""})
    path = path.format(tmp_path)
    modules = dumps([{"path": path, "type": f"{path}/code.Class"}])
    source = write(tmp_path / "model", MODEL | {"modules.json": modules})
    assert assets(source) == ["config.json", "modules.json"]
    assert b"outside the folder" in run("export", source, tmp_path / "out").stderr


def test_links_cannot_make_a_search_endless(tmp_path):
    write(tmp_path, WEIGHTS | {"config.json": dumps({"types": {"a": "", "b": ""}})})
    for name in "ab":
        (tmp_path / name).symlink_to(".")
    assert "more than 10000 files" in refusal("ls", tmp_path)


@pytest.mark.parametrize("how", ["mode", "group", "link", "link into a folder", "subfolder"])
def test_what_is_more_private_than_the_weights_stays(tmp_path, mount, how):
    source = write(tmp_path / "model", MODEL)
    name = "additional_chat_templates/a.jinja" if how == "subfolder" else "chat_template.jinja"
    secret = tmp_path / "home/secret" if "link" in how else source / name
    write(secret.parent, {secret.name: b"MARKER"})
    if "link" in how:
        (source / name).symlink_to(secret)
    closed = secret.parent if "folder" in how else secret
    closed.chmod(0o640 if how == "group" else 0o700)
    point = mount(source)
    assert "fewer users may read it" in run("export", source, tmp_path / "out").stderr.decode()
    run("pack", source, tmp_path / "a.pack")
    assert b"MARKER" not in (tmp_path / "a.pack").read_bytes()
    assert name not in files(tmp_path / "out") | files(point / "safetensors")
    closed.chmod(0o755)
    assert (point / "safetensors" / name).read_bytes() == b"MARKER"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
@pytest.mark.parametrize("private", [MODEL, WEIGHTS], ids=["all", "weights"])
def test_a_copy_is_as_private_as_its_source(tmp_path, mode, private):
    source = write(tmp_path / "model", MODEL)
    for name in private:
        (source / name).chmod(mode)
    (tmp_path / "old").touch(0o644)
    for pack in "new.pack", "old":
        run("pack", source, tmp_path / pack)
    assert not stat.S_IMODE((tmp_path / "old").stat().st_mode) & ~mode
    run("export", source, tmp_path / "a")
    run("export", tmp_path / "new.pack", tmp_path / "b")
    copies = [*tmp_path.glob("*.pack"), *tmp_path.glob("[ab]/*")]
    assert [stat.S_IMODE(copy.stat().st_mode) for copy in copies] == [mode] * 7
    assert assets(tmp_path / "b") == ["config.json"]


def test_a_copy_from_a_mount_is_as_private_as_any_shard(tmp_path, mount):
    source = save_indexed(tmp_path / "model", a=filled(1), b=filled(2))
    max(source.glob("*.safetensors")).chmod(0o600)
    point = mount(source)
    run("pack", point, tmp_path / "new.pack")
    run("export", point, tmp_path / "out")
    copies = [tmp_path / "new.pack", *(tmp_path / "out").iterdir()]
    assert {stat.S_IMODE(copy.stat().st_mode) for copy in copies} == {0o600}


def test_a_mount_sees_a_new_file_in_a_subfolder(tmp_path, mount):
    source = write(tmp_path / "model", MODEL | {"additional_chat_templates/a.jinja": b"a"})
    folder = mount(source) / "safetensors/additional_chat_templates"
    assert os.listdir(folder) == ["a.jinja"]
    write(source, {"additional_chat_templates/b.jinja": b"b"})
    assert (folder / "b.jinja").read_bytes() == b"b"


OTHER = safetensors({"w": b"x"})
SHARDED = {"s.safetensors": OTHER, "model.safetensors.index.json": index({"w": "s.safetensors"})}
CHOICES = {
    "whole before index": MODEL | SHARDED,
    "no strays": MODEL | {"ema.safetensors": safetensors({"ema.w": b"x"})},
    "named": {
        "config.json": dumps({"transformers_weights": "sub/own.safetensors"}),
        "sub/own.safetensors": WEIGHTS["model.safetensors"],
        "model.safetensors": OTHER,
    },
    "named index": {
        "config.json": dumps({"transformers_weights": "own.safetensors.index.json"}),
        "own.safetensors.index.json": index({"w": "part.safetensors"}),
        "part.safetensors": WEIGHTS["model.safetensors"],
    }
    | SHARDED,
    "diffusers' index first": {
        "config.json": b"{}",
        "diffusion_pytorch_model.safetensors": OTHER,
        "diffusion_pytorch_model.safetensors.index.json": index({"w": "part.safetensors"}),
        "part.safetensors": WEIGHTS["model.safetensors"],
    },
}


@pytest.mark.parametrize("case", CHOICES)
def test_the_weights_are_those_that_the_loader_opens(tmp_path, case):
    source = write(tmp_path / "model", CHOICES[case])
    run("export", source, tmp_path / "out")
    assert contents(source) == contents(tmp_path / "out") == {"w": b"1"}


def test_named_weights_that_are_missing_are_not_replaced(tmp_path):
    write(tmp_path, WEIGHTS | {"config.json": dumps({"transformers_weights": "own.safetensors"})})
    assert "own.safetensors: this shard is missing" in refusal("ls", tmp_path)
    write(tmp_path, {"config.json": b'{// mine\n"transformers_weights": "own.safetensors"}'})
    assert "config.json: bad JSON at byte 1" in refusal("ls", tmp_path)


def test_a_hub_cache_opens_at_main(tmp_path):
    cache = tmp_path / "models--org--name"
    write(cache, {"snapshots/0a/model.safetensors": OTHER, "blobs/0": b""})
    write(cache / "snapshots/1b", MODEL)
    assert "without refs/main" in refusal("export", cache, tmp_path / "out")
    write(cache, {"refs/main": b"1b\n"})
    assert (contents(cache), assets(cache)) == ({"w": b"1"}, ["config.json"])


def pack_with_name(tmp_path, name):
    """A pack whose asset in a subfolder has been given another name."""
    stored, pack = b"additional_chat_templates/a.jinja", tmp_path / "a.pack"
    run("pack", write(tmp_path / "model", MODEL | {stored.decode(): b"x"}), pack)
    assert pack.read_bytes()[12] == 2  # the feature bit

    def rename(_, entries):
        at = entries.index(stored)
        entries[at - 4 : at + len(stored)] = struct.pack("<I", len(name)) + name

    rewrite(pack, rename)
    return pack


@pytest.mark.parametrize(
    "name",
    ["../x", "a/../../x", "{}/x", "a//x", "a/", "./x", "", "a/" * 600 + "x", "config.json/x"],
)
def test_a_name_in_a_pack_cannot_leave_the_folder(tmp_path, name):
    pack = pack_with_name(tmp_path, name.format(tmp_path).encode())
    assert "asset" in refusal("export", pack, tmp_path / "out").removeprefix(f"ckptfs: {pack}")
    assert sorted(os.listdir(tmp_path)) == ["a.pack", "model"]
