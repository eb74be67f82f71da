"""performance.md. Its benchmarks take minutes on a GPU, so each runs only as far as its plan or
its arguments here. The scoreboard stage runs those that need no further peer, on tiny inputs."""

import json
import os

import pytest
from python.helpers import python
from support import ROOT

from docs import pages

# One process for all, since each imports PyTorch.
REHEARSE = """
import argparse, json, runpy, sys

parse = argparse.ArgumentParser.parse_args
def parse_and_stop(parser):
    parse(parser)
    sys.exit()

sys.path.insert(0, "tests/bench")
for words in json.loads(sys.argv[1]):
    plans = words[0].endswith("scoreboard.py") and "--from" not in words
    argparse.ArgumentParser.parse_args = parse if plans else parse_and_stop
    sys.argv = words + ["--plan"] * plans
    try:
        runpy.run_path(words[0], run_name="__main__")
    except SystemExit as end:
        assert not end.code, words
"""


@pytest.mark.page("docs/performance.md")
def test_performance(page):
    if pages.commands("pip install", [page.name]):
        page.omit("pip install", because="it would change the tests' own environment")
    page.omit("tests/bench/", because="it is rehearsed below")
    commands = pages.commands("tests/bench/", [page.name])
    for script in (ROOT / words[0] for words in commands):
        assert os.access(script, os.X_OK) and script.read_text().startswith("#!"), script
    python("-c", REHEARSE, json.dumps(commands), cwd=ROOT)
