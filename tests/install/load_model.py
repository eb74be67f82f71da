"""load_model.py FOLDER: loads the case that real_model.py made, with the package alone."""

import hashlib
import json
import sys
from pathlib import Path

import ckptfs

case = Path(sys.argv[1])
expected = json.loads((case / "expected.json").read_text())

with ckptfs.open(case / "ckpt") as checkpoint:
    loaded = {name: bytearray(it.nbytes) for name, it in checkpoint.items()}
    ckptfs.fill((checkpoint[name], it) for name, it in loaded.items())
sums = {name: {"sha256": hashlib.sha256(it).hexdigest()} for name, it in loaded.items()}
assert sums == expected["tensors"]

# A URL takes the machine's libcurl, beside the libraries that the package brings.
with ckptfs.open(expected["url"]) as checkpoint:
    assert checkpoint["model.norm.weight"].tobytes() == loaded["model.norm.weight"]
print(f"{len(loaded)} tensors are equal, loaded by {ckptfs.__file__}")
