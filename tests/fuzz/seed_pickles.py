"""Usage: seed_pickles.py DIR CORPUS. Writes bare pickles for the fuzzer to start from."""

import argparse
import collections
import pickle
import sys
import zipfile
from pathlib import Path

out, corpus = map(Path, sys.argv[1:])
for path in corpus.glob("*/ckpt/*"):
    name = path.parent.parent.name
    if path.name == ".metadata":
        (out / name).write_bytes(path.read_bytes())
    elif name.startswith("pt_") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            (out / name).write_bytes(archive.read(archive.namelist()[0]))

value = [None, 1.5, -(2**70), b"\xff", bytearray(3), {1}, frozenset("a"), argparse.Namespace(a=1)]
value.append(collections.OrderedDict({(1, 2): collections.Counter("ab")}))
for protocol in range(2, 6):
    (out / f"protocol{protocol}").write_bytes(pickle.dumps(value, protocol))
