"""docs/architecture.md speaks only of files and names that exist."""

import re

from support import ROOT

PAGE = re.sub(r"```.*?```", "", (ROOT / "docs/architecture.md").read_text(), flags=re.S)
QUOTED = set(re.findall(r"`([^`]+)`", PAGE))
SOURCES = [it for it in (ROOT / "src").rglob("*") if it.suffix in (".c", ".h", ".cu", ".py")]
FOLDERS = {it.relative_to(ROOT / "src").parts[0] for it in SOURCES} - {"include"}


def test_every_file_that_it_names_exists():
    paths = [it for it in QUOTED if re.fullmatch(r"\S+/\S+|\S+\.(c|h|cu|py|inc)", it)]
    assert len(paths) > 50
    assert not [it for it in paths if not any((top / it).exists() for top in (ROOT, ROOT / "src"))]


def test_every_name_that_it_quotes_is_in_the_source():
    source = "".join(it.read_text() for it in SOURCES)
    known = {*re.findall(r"\w+", source), *re.findall(r"struct \w+(?= \{)", source)}
    names = [it for it in QUOTED if re.fullmatch(r"(struct )?\w+", it)]
    assert len(names) > 50
    assert not [it for it in names if it not in known | FOLDERS]


def test_its_table_has_every_folder():
    table = PAGE.partition("| Folder |")[2].partition("\n\n")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", table, re.M)) == FOLDERS
