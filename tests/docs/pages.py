#!/usr/bin/env python3
"""The manual's pages, and the code in them.

pages.py PAGE TEXT prints the first block of PAGE that contains TEXT, for a test that is a script.
"""

import dataclasses
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/*.md", "docs/man/*.scd")
    for path in sorted(ROOT.glob(pattern))
]
DATA = ("text", "json")  # the languages of diagrams, layouts and messages

FENCE = re.compile(r"^([ \t]*)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
# A whole command in a sentence: one with operands, none of which is a PLACEHOLDER.
INLINE = re.compile(r"`(ckptfs\s[a-z]+\s(?!-)(?![^`]*\b[A-Z]{2,}\b)[^`]+)`")


@dataclasses.dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    def commands(self):
        """Each command of an sh or console block, with the output shown for it or None."""
        lines = self.text.splitlines(keepends=True)
        while lines:
            command = lines.pop(0)
            if self.language == "console":
                assert command.startswith("$ "), f"{self}: {command!r} is not a command"
                command = command[2:]
            while not is_whole(command):
                assert lines, f"{self}: {command!r} does not end"
                command += lines.pop(0)
            shown = "" if self.language == "console" else None
            while shown is not None and lines and not lines[0].startswith("$ "):
                shown += lines.pop(0)
            if command.strip() and not command.startswith("#"):
                yield command, shown


def is_whole(command):
    parsed = subprocess.run(["bash", "-n"], input=command.encode(), capture_output=True)
    return not parsed.stderr and not command.endswith("\\\n")


def man_language(text):
    """scdoc's blocks name none."""
    if text.startswith("$ "):
        return "console"
    if re.match(r"\S+\s+/\S*\s+ckptfs\s", text):
        return "fstab"
    return "c" if re.search(r"^#include|\);$", text, re.MULTILINE) else "sh"


def blocks(page):
    """The fenced blocks and the commands in sentences, in the page's order."""
    source = (ROOT / page).read_text()
    found = []
    for match in FENCE.finditer(source):
        language, text = match[2], textwrap.dedent(match[3])
        if page.endswith(".scd"):
            text = re.sub(r"\\(.)", r"\1", text)
            language = man_language(text)
        found.append(Block(page, source.count("\n", 0, match.start()) + 2, language, text))
    prose = FENCE.sub(lambda match: "\n" * match[0].count("\n"), source)
    for match in INLINE.finditer(prose):
        line = prose.count("\n", 0, match.start()) + 1
        found.append(Block(page, line, "sh", " ".join(match[1].split()) + "\n"))
    return sorted(found, key=lambda block: block.line)


def code(page):
    return [block for block in blocks(page) if block.language not in DATA]


def snippet(page, text):
    """The first block of the page that contains the text."""
    for block in blocks(page):
        if text in block.text:
            return block
    raise LookupError(f"no block of {page} contains {text!r}")


def commands(start, pages=PAGES):
    """The words of each command on the pages that starts with this text."""
    return [
        shlex.split(command.replace("\\\n", ""), comments=True)
        for page in pages
        for block in blocks(page)
        if block.language == "sh" and start in block.text
        for command, _ in block.commands()
        if command.startswith(start)
    ]


if __name__ == "__main__":
    print(snippet(*sys.argv[1:]).text, end="")
