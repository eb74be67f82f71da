"""What holds for every page of the manual."""

import itertools
import re
import urllib.parse

import pytest
from markdown_it import MarkdownIt
from support import ROOT, run

from docs import pages

MARKDOWN = [page for page in pages.PAGES if page.endswith(".md")]
CODE = re.compile(r"^(\$ |ckptfs [a-z]+ |sudo |import |#include)|ckptfs[._]\w+\(| 0 0$", re.M)


def parsed(path):
    return MarkdownIt("commonmark").enable("table").parse(path.read_text())


def anchors(path):
    """As GitHub names the headings."""
    tokens, found = parsed(path), []
    for opening, heading in itertools.pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children)
            found.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    return {f"{name}-{n}" if n else name for name in found for n in range(found.count(name))}


@pytest.mark.parametrize("name", MARKDOWN)
def test_links_lead_somewhere(name):
    path, broken = ROOT / name, []
    for token in (part for it in parsed(path) for part in it.children or []):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and not (url := urllib.parse.urlsplit(link)).scheme:
            target = path.parent / url.path if url.path else path
            if not target.exists() or (url.fragment and url.fragment not in anchors(target)):
                broken.append(link)
    assert not broken


@pytest.mark.parametrize("name", MARKDOWN)
def test_every_block_is_found(name):
    lines = {it.map[0] + 2 for it in parsed(ROOT / name) if it.type in ("fence", "code_block")}
    assert lines <= {block.line for block in pages.blocks(name)}


@pytest.mark.parametrize("name", MARKDOWN)
def test_no_code_passes_for_data(name):
    for block in pages.blocks(name):
        if block.language in pages.DATA:
            assert not CODE.search(block.text), block


@pytest.mark.parametrize("name", [page for page in MARKDOWN if page != "CHANGELOG.md"])
def test_the_commands_and_calls_in_sentences_exist(name):
    spans = [
        part.content
        for token in parsed(ROOT / name)
        for part in token.children or []
        if part.type == "code_inline"
    ]
    headers = "".join(it.read_text() for it in (ROOT / "src").rglob("*.h"))
    package = (ROOT / "src/python/ckptfs/__init__.py").read_text()
    for span in spans:
        if command := re.match(r"ckptfs ([a-z]+)", span):
            usage = run(command[1], "--help").stdout.decode()
            assert set(re.findall(r"--[\w-]+", span)) <= set(re.findall(r"--[\w-]+", usage)), span
        if call := re.match(r"(?i)ckptfs_\w+", span):
            assert re.search(rf"\b{call[0]}\b", headers), span
        if call := re.match(r"ckptfs\.(?![chp]c?$)(\w+)", span):
            assert f'"{call[1]}"' in package, span


@pytest.mark.parametrize("name", [page for page in pages.PAGES if pages.code(page)])
def test_a_page_with_code_has_a_test(name):
    tests = "".join(it.read_text() for it in (ROOT / "tests/docs").glob("test_*.py"))
    assert f'@pytest.mark.page("{name}")' in tests
