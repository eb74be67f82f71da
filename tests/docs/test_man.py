"""The man pages and the shell completion name all that exists, and nothing else."""

import re
import subprocess

import pytest
from support import BUILD, CKPTFS, ROOT, corpus_case, refusal, run

MAN = ROOT / "docs/man"
FLAG = r"(?<![\w-])--?[a-zA-Z][\w-]*"


def parts(text, mark):
    """The text under each heading of one level."""
    found = re.split(rf"^{mark} (.*)\n", text, flags=re.M)
    return dict(zip(found[1::2], found[2::2], strict=True))


def sections(page):
    return parts((MAN / f"{page}.scd").read_text(), "#")


def terms(text):
    """The lines that an indented one explains."""
    return "\n".join(re.findall(r"^(\*.*)\n\t", text, re.M))


def bold(text, pattern=r"[\w-]+"):
    return set(re.findall(rf"\*({pattern})\*", text))


def commands():
    return set(re.findall(r"^  ([a-z]+) ", run("--help").stdout.decode(), re.M))


def flags(command):
    text = run(command, "--help").stdout.decode()
    rows = re.findall(r"^  (?:(-\w),|   ) (--[\w-]+)", text, re.M)
    return {flag for row in rows for flag in row if flag}


def completions(*words):
    script = """source "$1"; shift; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _ckptfs "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    command = ["bash", "-c", script, "bash", ROOT / "scripts/completion/ckptfs", CKPTFS, *words]
    return set(subprocess.check_output(command, text=True).split())


def test_commands_and_their_flags():
    page = sections("ckptfs.1")
    own = {title.split()[0]: text for title, text in parts(page["COMMANDS"], "##").items()}
    assert own.keys() == commands()
    assert completions("") == commands() | {"--help", "--version"}
    for command, text in own.items():
        named = bold(terms(text), FLAG) | {"-h", "--help"}
        for shared in parts(page["SHARED OPTIONS"], "##").values():
            if command in bold(re.search("These apply to .*", shared)[0]):
                named |= bold(terms(shared), FLAG)
        real = flags(command)
        assert named == real, command
        assert completions(command, "--") == {flag for flag in real if flag.startswith("--")}


@pytest.mark.parametrize("flag", ["--io", "--dtype", "--recipe", "--format"])
def test_values_of_flags(flag, tmp_path):
    message = refusal("export", corpus_case("st_single")[0], tmp_path / "out", flag, "?")
    real = set(re.findall(r"\w+", message.split("'?'")[1]))
    real -= {"is", "not", "one", "of", "or", "neither", "nor"}
    named = re.search(rf"^\*{flag}\* (\w+\|[\w|]+)", (MAN / "ckptfs.1.scd").read_text(), re.M)[1]
    assert set(named.split("|")) == real
    assert completions("export", flag, "") == real


def test_environment():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.c"))
    for name in bold(terms(sections("ckptfs.1")["ENVIRONMENT"])):
        assert f'"{name}"' in source


def test_mount_options():
    def is_known(option):
        command = [CKPTFS, "mount", "--dry-run", "-o", option, "source", "dir"]
        return b"unknown mount option" not in subprocess.run(command, capture_output=True).stderr

    source = (ROOT / "src/fs/config.c").read_text()
    source, tables = re.subn(r"ignored\[\] = \{.*?\}", "", source, flags=re.S)
    assert tables == 1
    real = set(filter(is_known, re.findall(r'"([a-z_]+)"', source)))
    named = bold(sections("mount.ckptfs.8")["MOUNT OPTIONS"]) - {"ckptfs", "mount"}
    assert {"keep_gpu", "run_as"} <= real <= named
    assert all(map(is_known, named))


def test_flags_of_the_mount_helper():
    letters = re.search(r"getopts (\S+)", (ROOT / "mount-helpers/mount.ckptfs.in").read_text())[1]
    named = bold(terms(sections("mount.ckptfs.8")["OPTIONS"]))
    assert named == {f"-{letter}" for letter in letters if letter != ":"}


def test_ioctls():
    header = (ROOT / "src/include/ckptfs/ioctl.h").read_text()
    text = sections("ioctl_ckptfs.2")["DESCRIPTION"]
    real = re.findall(r"define (\w+) _IO\w*\(\w+, \d+(?:, (struct \w+))?\)", header)
    assert sorted(re.findall(r"^\*(\w+)\*(?: \((.*)\))?$", terms(text), re.M)) == sorted(real)
    assert bold(text, r"CKPTFS_\w+") <= set(re.findall(r"define (\w+)", header))


def test_functions():
    header = (ROOT / "src/include/ckptfs/ckptfs.h").read_text()
    declared = re.findall(r"\b(ckptfs_\w+)\(", re.sub(r"/\*.*?\*/", "", header, flags=re.S))
    symbols = subprocess.check_output(["nm", "-D", BUILD / ".libs/libckptfs.so"], text=True)
    exported = re.findall(r" T (\w+)", symbols)
    named = bold(sections("libckptfs.3")["DESCRIPTION"], r"ckptfs_\w+")
    assert named == set(declared) == set(exported)


@pytest.mark.parametrize("path", sorted(MAN.glob("*.scd")), ids=lambda path: path.stem)
def test_files_that_are_named_exist(path):
    for name in re.findall(r"_([\w/-]+\.(?:md|c))_", path.read_text()):
        assert (ROOT / "docs" / name).exists() or (ROOT / name).exists()


@pytest.mark.page("docs/man/ckptfs.1.scd")
def test_examples_of_the_command(page):
    page.copy(corpus_case("st_hf_sharded")[0], "model")
    assert "Same: " in page.run("ckptfs diff")
    assert "model.safetensors" in page.run("ckptfs mount")


@pytest.mark.page("docs/man/libckptfs.3.scd")
def test_example_of_the_library(page):
    import numpy as np
    from safetensors.numpy import save_file

    save_file({"w": np.frombuffer(b"the weights", np.uint8)}, "model.safetensors")
    assert page.run("int main", arguments="model.safetensors").strip() == "the weights"
