"""The scoreboard must not flatter: it notices wrong bytes, and judges by the stated rules."""

import json
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = [pytest.mark.torch, pytest.mark.slow]


def scoreboard(*args, status=0):
    command = [sys.executable, ROOT / "tests/bench/scoreboard.py", *args]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def test_one_wrong_bit_fails_the_run(tmp_path):
    args = ["small", "--repeat=1", "--only=^(ckptfs|safetensors)$", "--keep=safetensors"]
    args += [f"--dir={tmp_path}", f"--tmpfs={tmp_path}"]
    assert "x safetensors" in scoreboard(*args)

    shard = next(tmp_path.rglob("model-3.safetensors"))
    data = bytearray(shard.read_bytes())
    data[-2] ^= 1
    shard.write_bytes(data)
    output = scoreboard(*args, status=1)
    assert "ckptfs: wrong bytes in layers.3." in output
    assert "x safetensors" not in output


def test_verdicts_use_medians_the_best_peer_and_one_run(tmp_path):
    def machine(*rows):
        described = {"device": "GPU", "cores": 1, "linux": "6", "versions": {}, "layers": 32}
        return {"kind": "machine", "rows": rows, **described}

    def run(who, seconds, ways=1):
        sizes = dict.fromkeys(["least_bytes", "disk_bytes", "peak_bytes"], 12e9)
        scene = ["llama", "safetensors", "cold", ways]
        return {"kind": "run", "scene": scene, "who": who, "seconds": seconds, **sizes}

    lines = [
        machine("cold", "tp4-cold"),
        {"kind": "ceiling", "name": "read", "speed": 2e9, "files": ["llama", "safetensors"]},
        {"kind": "ceiling", "name": "read", "speed": 9e9, "files": ["llama", "dcp"]},
        *(run("ckptfs[io=direct]", seconds) for seconds in (4.1, 5, 9)),
        run("safetensors", 10),
        run("runai", 4),
        run("ckptfs[io=direct]", 4.2, ways=4),
        run("ckptfs[mount]", 4.8, ways=4),
        run("safetensors", 4, ways=4),
        machine("cold"),
        run("ckptfs[mount]", 1),
    ]
    results, tables, chart = tmp_path / "results", tmp_path / "tables", tmp_path / "chart"
    results.write_text("\n".join(map(json.dumps, lines)))
    scoreboard("--from", results, "--markdown", tables, "--chart", chart)

    rows = [
        [cell.strip() for cell in row.split("|")[1:-1]] for row in tables.read_text().splitlines()
    ]
    found = {
        (row[0], row[2], row[5]): row[-1] for row in rows if row and row[0] in ("cold", "tp4-cold")
    }
    # runai read at 3 GB/s, which raises these files' ceiling. 90% of it excuses a ratio.
    assert found["cold", "ckptfs[io=direct]", "0.8x as fast as the best peer"] == "MISSED"
    assert found["cold", "ckptfs[io=direct]", "80% of the read ceiling"] == ""
    assert found["tp4-cold", "ckptfs[io=direct]", "0.952x as fast as the best peer"] == "met"
    assert found["tp4-cold", "ckptfs[mount]", "0.833x as fast as the best peer"] == "MISSED"
    assert not any(key[:2] == ("cold", "ckptfs[mount]") for key in found)
    assert "5.00 ckptfs, 0.8x" in chart.read_text()
