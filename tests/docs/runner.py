"""Runs the code of one page, in one folder, one shell and one Python namespace."""

import contextlib
import dataclasses
import functools
import io
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from docs.terminal import Terminal
from gpu.harness import REAL, environment
from support import BUILD, CKPTFS, ROOT

from docs import pages

DEVICE = "cuda" if REAL else "cpu"


def words(text):
    return "".join(" ".join(line.split()) + "\n" for line in text.strip().splitlines())


def matches(shown, output):
    """But for the width of spaces. `...` stands for part of a line or, by itself, for lines."""
    pattern = "".join(
        r"(?:.*\n)*?" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n"
        for line in words(shown).splitlines()
    )
    return re.fullmatch(pattern, words(output))


class Page:
    """`folder` is the working directory, and `names` holds the globals of the Python blocks."""

    def __init__(self, name, folder, tools):
        self.name, self.folder, self.tools = name, folder, tools
        self.names = {"__name__": "__main__"}
        self.waiting = pages.code(name)
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(self.unmount)

    def copy(self, source, name):
        """Puts a file or folder of the repository in the working directory."""
        source, target = ROOT / source, self.folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if source.is_dir() else shutil.copy2)(source, target)
        return target

    def replace(self, old, new):
        """Substitutes for something that a test cannot have, in the blocks that have yet to run."""
        assert any(old in block.text for block in self.waiting), f"{self.name} has no {old!r}"
        self.waiting = [
            dataclasses.replace(block, text=block.text.replace(old, str(new)))
            for block in self.waiting
        ]

    def take(self, text):
        """The first waiting block that contains the text. The caller must see to it."""
        for block in self.waiting:
            if text in block.text:
                self.waiting.remove(block)
                return block
        raise LookupError(f"no block of {self.name} that has yet to run contains {text!r}")

    def run(self, text, **options):
        """Runs that block, and returns what it printed. Each language has its options below."""
        return self.run_block(self.take(text), **options)

    def run_rest(self):
        while self.waiting:
            self.run_block(self.waiting.pop(0))

    def elsewhere(self, text, test):
        """Leaves that block to a test of another stage, which must take it from the page, by
        the same text, or have each of its lines."""
        block, source = self.take(text), (ROOT / test).read_text()
        if re.search(rf"""{re.escape(self.name)}["', ]+{re.escape(text)}""", source):
            return
        for line in words(re.sub(r"(^|\s)#.*|\\$", "", block.text, flags=re.M)).splitlines():
            assert line in words(source), f"{block}: {test} does not run {line!r}"

    def omit(self, text, *, because):
        """Leaves out the commands of sh blocks that start with the text."""
        assert because
        commands = [
            command
            for block in self.waiting
            if block.language == "sh"
            for command, _ in block.commands()
            if command.startswith(text)
        ]
        assert commands, f"{self.name} has no command with {text!r}"
        for command in dict.fromkeys(commands):
            self.replace(command, "")

    def shell(self, command, status=0):
        """Runs a command in the page's shell, and returns what it printed."""
        got, output = self.terminal.run(command)
        assert got == status, f"{self.name}: {command.strip()}\nexited with {got}:\n{output}"
        return output

    def run_block(self, block, **options):
        ways = {
            "sh": self.run_commands,
            "console": self.run_commands,
            "python": self.run_python,
            "c": self.run_c,
            "fstab": self.run_fstab,
        }
        assert block.language in ways, f"{block}: no way to run a block of {block.language!r}"
        return ways[block.language](block, **options)

    def run_commands(self, block, status=None, vary=None):
        """`status` maps a part of a command to its exit status, if that is not 0. What the
        pattern `vary` matches, such as a time, may differ from the output that is shown."""

        def steady(text):
            text = text.replace(f"{self.folder}/", "")
            return re.sub(vary, "?", text) if vary else text

        outputs = []
        for command, shown in block.commands():
            wanted = next((n for part, n in (status or {}).items() if part in command), 0)
            outputs.append(output := self.shell(command, wanted))
            same = shown is None or matches(steady(shown), steady(output))
            assert same, f"{block}: {command.strip()}\nprints:\n{output}\nand not:\n{shown}"
        return "".join(outputs)

    def run_python(self, block):
        text = block.text if REAL else re.sub(r'"cuda(:0)?"', '"cpu"', block.text)
        program = compile("\n" * (block.line - 1) + text, ROOT / block.page, "exec")
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(program, self.names)
        return output.getvalue()

    def run_c(self, block, within="BLOCK", arguments=""):
        """`within` is a program with the word BLOCK where a fragment goes."""
        source, program = self.tools / "snippet.c", self.tools / "snippet"
        located = f'\n#line {block.line} "{block.page}"\n{block.text}'
        source.write_text(within.replace("BLOCK", located))
        cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
        self.shell(
            f"cc -Wall -Wextra -Werror -I{ROOT}/src/include -isystem {cuda}/include -o {program} "
            f"{source} -L{BUILD}/.libs -lckptfs {BUILD}/tests/gpu/double/libcuda.so.1"
        )
        return self.shell(
            f"LD_LIBRARY_PATH={environment()['LD_LIBRARY_PATH']} {program} {arguments}"
        )

    def run_fstab(self, block, then="true"):
        """Has mount(8) mount the lines, which takes root, and runs the command `then` meanwhile."""
        if os.geteuid():
            pytest.skip("needs root")
        helper = self.tools / "sbin/mount.ckptfs"
        helper.parent.mkdir(exist_ok=True)
        text = (ROOT / "mount-helpers/mount.ckptfs.in").read_text()
        helper.write_text(text.replace("@bindir@", str(CKPTFS.parent)))
        helper.chmod(0o755)
        (self.tools / "fstab").write_text(block.text)
        points = " ".join(line.split()[1] for line in block.text.splitlines())
        assert all(Path(point).is_relative_to(self.folder) for point in points.split())
        (self.tools / "script").write_text(
            f"mkdir -p {points}; mount --bind {helper.parent} /sbin/\n"
            f"mount -a -T {self.tools}/fstab; trap 'umount {points}' EXIT\n"
            f"for point in {points}; do mountpoint -q $point; done\n{then}\n"
        )
        return self.shell(f"unshare --mount sh -e {self.tools}/script")

    @functools.cached_property
    def terminal(self):
        """Starts on first use, with the environment of that moment. Only ckptfs sees the double."""
        libraries = environment()["LD_LIBRARY_PATH"]
        (self.tools / "bin").mkdir(exist_ok=True)
        command = self.tools / "bin/ckptfs"
        command.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={libraries} exec {CKPTFS} "$@"\n')
        command.chmod(0o755)
        path = f"{command.parent}:{os.environ['PATH']}"
        terminal = Terminal(self.folder, {**os.environ, "PATH": path})
        self.cleanup.callback(terminal.close)
        return terminal

    def unmount(self):
        for line in Path("/proc/self/mounts").read_text().splitlines():
            if Path(point := line.split()[1]).is_relative_to(self.folder):
                subprocess.run([CKPTFS, "umount", point], check=True)
